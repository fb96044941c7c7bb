//! The operator's own DynamoDB tables.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, Result};
use aws_sdk_dynamodb::types::{AttributeValue, ProjectionType};

use super::dynamodb::Item;
use crate::platform::Clients;

/// One read of a table or index.
#[derive(Debug, Clone, Default)]
pub struct TableRead<'a> {
    pub table: &'a str,
    pub index: Option<&'a str>,
    /// The partition key's name and value. Without it the table is scanned.
    pub partition: Option<(&'a str, &'a str)>,
    /// All attributes if empty.
    pub attributes: Vec<&'a str>,
    /// The cursor that the previous read returned.
    pub cursor: Option<&'a str>,
    pub limit: usize,
}

/// The names of the key attributes of a table or index.
pub struct TableKey(pub Vec<String>);

impl TableKey {
    pub fn from_cursor(cursor: &str) -> Result<Self> {
        Ok(Self(decode_cursor(cursor)?.into_keys().collect()))
    }

    pub fn build_cursor_after(&self, item: &Item) -> Result<String> {
        let part = |name: &String| Some((name.clone(), item.get(name)?.clone()));
        encode_cursor(
            self.0.iter().map(part).collect::<Option<_>>().context("an item lacks one of its key attributes")?,
        )
    }
}

fn encode_cursor(key: Item) -> Result<String> {
    Ok(serde_json::to_string(&serde_dynamo::Item::from(key))?)
}

fn decode_cursor(cursor: &str) -> Result<Item> {
    Ok(serde_json::from_str::<serde_dynamo::Item>(cursor)?.into())
}

pub struct UserTableReader {
    pub(super) clients: Arc<Clients>,
}

impl UserTableReader {
    /// Returns the attributes that a global index projects, or `None` if every attribute can be read through `index`.
    pub async fn get_projected_attributes(&self, table: &str, index: &str) -> Result<Option<Vec<String>>> {
        let response = Box::pin(self.clients.dynamodb.describe_table().table_name(table).send()).await;
        let context = || format!("describing the table {table}, whose own ARN must be in `ReadableTables`");
        let description = response.with_context(context)?.table.with_context(context)?;
        let index = description.global_secondary_indexes().iter().find(|it| it.index_name() == Some(index));
        let Some((index, projection)) = index.and_then(|index| Some((index, index.projection()?))) else {
            return Ok(None);
        };
        let keys = description.key_schema().iter().chain(index.key_schema()).map(|key| key.attribute_name.clone());
        let attributes = keys.chain(projection.non_key_attributes().iter().cloned()).collect();
        Ok((projection.projection_type() != Some(&ProjectionType::All)).then_some(attributes))
    }

    /// Returns zero or more items, at most 1 MB of them, and a cursor unless the end was reached.
    pub async fn read_page(&self, read: TableRead<'_>) -> Result<(Vec<Item>, Option<String>)> {
        let mut start = read.cursor.map(decode_cursor).transpose()?;
        let aliased =
            read.attributes.iter().enumerate().map(|(index, name)| (format!("#a{index}"), (*name).to_owned()));
        let mut names: HashMap<String, String> = aliased.collect();
        let projection = Some(names.keys().cloned().collect::<Vec<_>>().join(",")).filter(|it| !it.is_empty());
        macro_rules! page {
            ($request:expr) => {{
                let request = ($request.table_name(read.table).set_index_name(read.index.map(str::to_owned)))
                    .consistent_read(read.index.is_none())
                    .set_projection_expression(projection)
                    .set_expression_attribute_names(Some(names).filter(|names| !names.is_empty()))
                    .set_exclusive_start_key(start)
                    .limit(read.limit.try_into()?);
                let page =
                    Box::pin(request.send()).await.with_context(|| format!("reading the table {}", read.table))?;
                (page.items, page.last_evaluated_key)
            }};
        }
        let (items, last) = match read.partition {
            Some((name, value)) => {
                let value = AttributeValue::S(value.to_owned());
                names.insert("#partition".into(), name.to_owned());
                // Overwrites the partition in the cursor, so a cursor cannot select another tenant.
                start.iter_mut().for_each(|start| drop(start.insert(name.to_owned(), value.clone())));
                let query = self.clients.dynamodb.query().key_condition_expression("#partition = :partition");
                page!(query.expression_attribute_values(":partition", value))
            }
            None => page!(self.clients.dynamodb.scan()),
        };
        Ok((items.unwrap_or_default(), last.map(encode_cursor).transpose()?))
    }
}
