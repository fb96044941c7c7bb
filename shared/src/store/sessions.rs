//! Console sessions that were signed out. A session is an encrypted cookie, so only its revocation is stored.

use anyhow::Result;
use serde::de::IgnoredAny;

use super::{
    dynamodb::{DynamoDb, Table, build_key},
    write::Write,
};
use crate::model::Digest;

pub struct SessionStore {
    pub(super) db: DynamoDb,
}

impl SessionStore {
    pub async fn revoke_session(&self, id: &Digest) -> Result<()> {
        let write = Write::update(Table::Control, build_key("ended-session", id)).set("ended_at", self.db.clock.now());
        self.db.try_write(write).await.map(drop)
    }

    pub async fn is_revoked(&self, id: &Digest) -> Result<bool> {
        Ok(self.db.get_record::<IgnoredAny>(Table::Control, build_key("ended-session", id)).await?.is_some())
    }
}
