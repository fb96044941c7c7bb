//! Job content: payloads, step outputs, envelopes, diagnostics and export parts. Every S3 object is written once.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use aws_sdk_s3::{error::SdkError, presigning::PresigningConfig};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::dynamodb::sleep_with_backoff;
use crate::{
    model::{Digest, JobId, TenantId, limits},
    platform::{Clients, Settings},
};

const METADATA_KEY: &str = "mark";
/// The SDK's timeouts end when the response headers arrive, so the body needs its own.
const BODY_TIMEOUT: Duration = Duration::from_secs(25);

pub struct Object {
    pub bytes: Bytes,
    /// Written atomically with the object. A presigned download shows it, so private values must be encrypted.
    pub metadata: Option<String>,
}

/// Text that is stored inline in a journal entry, or in S3 where that costs less.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StoredText {
    Text(String),
    Ref(String),
}

fn get_http_status<E>(error: &SdkError<E>) -> Option<u16> {
    error.raw_response().map(|response| response.status().as_u16())
}

pub struct ContentStore {
    pub(super) clients: Arc<Clients>,
    pub(super) settings: Arc<Settings>,
}

impl ContentStore {
    pub fn build_payload_key(&self, job_id: &JobId) -> String {
        format!("{}/payloads/{job_id}.json", self.settings.locus)
    }

    pub fn build_export_prefix(&self, tenant: &TenantId, job_id: &JobId) -> String {
        format!("{}/exports/{tenant}/{job_id}/", self.settings.locus)
    }

    pub async fn put_output(&self, job_id: &JobId, text: &str) -> Result<StoredText> {
        if text.len() <= limits::INLINE_OUTPUT_BYTES {
            return Ok(StoredText::Text(text.to_owned()));
        }
        let key = format!("{}/steps/{job_id}/{}", self.settings.locus, &Digest::of(text).as_str()[..32]);
        self.put_if_absent(&key, text.to_owned().into(), None).await?;
        Ok(StoredText::Ref(key))
    }

    pub async fn get_output(&self, stored: &StoredText) -> Result<String> {
        match stored {
            StoredText::Text(text) => Ok(text.clone()),
            StoredText::Ref(key) => Ok(String::from_utf8(self.get_bytes(key).await?.into())?),
        }
    }

    /// Returns false if `key` exists. After a lost response, this call may be the one that created it.
    pub async fn put_if_absent(&self, key: &str, bytes: Bytes, metadata: Option<&str>) -> Result<bool> {
        let content_type = match key.rsplit('.').next() {
            Some("json") => "application/json",
            Some("csv") => "text/csv; charset=utf-8",
            Some("ndjson") => "application/x-ndjson",
            _ => "text/plain; charset=utf-8",
        };
        for attempt_index in 0..6 {
            let request = (self.clients.s3.put_object().bucket(&self.settings.bucket).key(key))
                .if_none_match("*")
                .content_type(content_type)
                .set_metadata(metadata.map(|metadata| [(METADATA_KEY.to_owned(), metadata.to_owned())].into()))
                .body(bytes.clone().into());
            match Box::pin(request.send()).await {
                Ok(_) => return Ok(true),
                Err(error) if get_http_status(&error) == Some(412) => return Ok(false),
                // A concurrent write of the key is in progress, and may still fail.
                Err(error) if get_http_status(&error) == Some(409) => sleep_with_backoff(attempt_index).await,
                // S3 may close the connection while a large body is being sent, before the client reads the 412.
                Err(SdkError::DispatchFailure(_)) if matches!(self.get_object(key).await, Ok(Some(_))) => {
                    return Ok(false);
                }
                Err(error) => return Err(error).with_context(|| format!("writing {key}")),
            }
        }
        bail!("writing {key} still conflicts with a concurrent write after 6 attempts")
    }

    pub async fn get_object(&self, key: &str) -> Result<Option<Object>> {
        match Box::pin(self.clients.s3.get_object().bucket(&self.settings.bucket).key(key).send()).await {
            Ok(output) => {
                let metadata = output.metadata.and_then(|mut metadata| metadata.remove(METADATA_KEY));
                let body = tokio::time::timeout(BODY_TIMEOUT, output.body.collect()).await;
                Ok(Some(Object { bytes: body??.into_bytes(), metadata }))
            }
            Err(error) if get_http_status(&error) == Some(404) => Ok(None),
            Err(error) => Err(error).with_context(|| format!("reading {key}")),
        }
    }

    /// Fails if the object does not exist.
    pub async fn get_bytes(&self, key: &str) -> Result<Bytes> {
        Ok(self.get_object(key).await?.with_context(|| format!("{key} is missing"))?.bytes)
    }

    pub async fn presign_download_url(&self, key: &str) -> Result<String> {
        let lifetime = PresigningConfig::expires_in(limits::LINK_LIFETIME)?;
        let request = self.clients.s3.get_object().bucket(&self.settings.bucket).key(key);
        Ok(Box::pin(request.presigned(lifetime)).await?.uri().to_owned())
    }

    /// Export parts are the only objects that the bucket policy allows to be deleted.
    pub async fn delete_export_part(&self, key: &str) -> Result<()> {
        match Box::pin(self.clients.s3.delete_object().bucket(&self.settings.bucket).key(key).send()).await {
            Err(error) if get_http_status(&error) != Some(404) => Err(error).with_context(|| format!("deleting {key}")),
            _ => Ok(()),
        }
    }

    /// Returns up to 200 part keys under an export's `prefix`.
    pub async fn list_export_parts(&self, prefix: &str) -> Result<Vec<String>> {
        let request = self.clients.s3.list_objects_v2().bucket(&self.settings.bucket).prefix(format!("{prefix}part-"));
        let listing = Box::pin(request.max_keys(200).send()).await.with_context(|| format!("listing {prefix}"))?;
        Ok(listing.contents.into_iter().flatten().filter_map(|object| object.key).collect())
    }
}
