//! Conditional writes and transactions, with retries of the transaction conflicts that the SDK does not retry.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};
use aws_sdk_dynamodb::{
    error::SdkError,
    operation::{
        delete_item::DeleteItemError, put_item::PutItemError, transact_write_items::TransactWriteItemsError,
        update_item::UpdateItemError,
    },
    types::{AttributeValue, Put, ReturnValue, ReturnValuesOnConditionCheckFailure::AllOld, TransactWriteItem, Update},
};
use serde::{Serialize, de::DeserializeOwned};

use super::dynamodb::{
    DynamoDb, Item, Table, collect_attribute_names, decode_item, encode_item, sleep_with_backoff, to_attribute,
};
use crate::model::Time;

const MAX_CONFLICT_ATTEMPTS: u32 = 10;

/// The outcome of a conditional write.
#[derive(Debug)]
pub enum Written<T> {
    /// Holds the item after the write.
    Applied(T),
    /// Holds the item that failed the condition. After a lost response, the caller itself may have written it.
    Refused(Option<T>),
}

impl<T> Written<T> {
    pub fn is_applied(&self) -> bool {
        matches!(self, Self::Applied(_))
    }

    /// Returns the item that is now stored, whichever caller wrote it.
    pub fn into_stored(self) -> Option<T> {
        match self {
            Self::Applied(item) => Some(item),
            Self::Refused(item) => item,
        }
    }

    /// Converts `Refused` to `Applied` if `is_own` accepts the stored item. This happens when the SDK retries a write
    /// whose response was lost.
    pub(super) fn accept_own_write(self, is_own: impl Fn(&T) -> bool) -> Self {
        match self {
            Self::Refused(Some(item)) if is_own(&item) => Self::Applied(item),
            other => other,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Put,
    Update,
    Delete,
}

#[derive(Clone)]
pub(super) struct Write {
    kind: Kind,
    table: Table,
    /// The whole item of a put, or the key of an update or delete.
    item: Item,
    sets: Vec<String>,
    adds: Vec<String>,
    removes: Vec<String>,
    condition: Option<String>,
    names: HashMap<String, String>,
    values: Item,
}

impl Write {
    fn new(kind: Kind, table: Table, item: Item) -> Self {
        let (sets, adds, removes, condition, names, values) = Default::default();
        Self { kind, table, item, sets, adds, removes, condition, names, values }
    }

    pub fn put(table: Table, key: Item, record: &impl Serialize) -> Self {
        Self::new(Kind::Put, table, encode_item(key, record))
    }

    /// A put that is refused if the item exists.
    pub fn insert(table: Table, key: Item, record: &impl Serialize) -> Self {
        let partition_key = if key.contains_key("pk") { "pk" } else { "job_id" };
        Self::put(table, key, record).when(format!("attribute_not_exists(#{partition_key})"))
    }

    pub fn update(table: Table, key: Item) -> Self {
        Self::new(Kind::Update, table, key)
    }

    pub fn delete(table: Table, key: Item) -> Self {
        Self::new(Kind::Delete, table, key)
    }

    /// Sets `revoked_at` on an existing item of the control table, unless it is already set.
    pub fn revoke(key: Item, now: Time) -> Self {
        Self::update(Table::Control, key).set_if_absent("revoked_at", now).when("attribute_exists(#pk)")
    }

    /// Sets an attribute. `None` removes it.
    pub fn set(mut self, name: &str, new: impl Serialize) -> Self {
        let new = to_attribute(new);
        match self.kind {
            _ if new.is_null() => return self.remove(&[name]),
            Kind::Put => drop(self.item.insert(name.to_owned(), new)),
            _ => {
                self.sets.push(format!("#{name} = :{name}"));
                self.values.insert(format!(":{name}"), new);
            }
        }
        self
    }

    pub fn set_if_absent(mut self, name: &str, new: impl Serialize) -> Self {
        self.sets.push(format!("#{name} = if_not_exists(#{name}, :{name})"));
        self.with(&format!(":{name}"), new)
    }

    /// Adds `amount` to a numeric attribute, whose `name` may contain any character.
    pub fn add(mut self, name: &str, amount: impl ToString) -> Self {
        let alias = format!("add{}", self.adds.len());
        self.adds.push(format!("#{alias} :{alias}"));
        self.names.insert(format!("#{alias}"), name.to_owned());
        self.values.insert(format!(":{alias}"), AttributeValue::N(amount.to_string()));
        self
    }

    pub fn remove(mut self, names: &[&str]) -> Self {
        if self.kind == Kind::Update {
            self.removes.extend(names.iter().map(|name| format!("#{name}")));
        }
        self
    }

    pub fn when(self, condition: impl Into<String>) -> Self {
        Self { condition: Some(condition.into()), ..self }
    }

    /// Binds a `:placeholder` of the condition to `value`.
    pub fn with(mut self, placeholder: &str, value: impl Serialize) -> Self {
        self.values.insert(placeholder.to_owned(), to_attribute(value));
        self
    }

    fn build_expression(&self) -> String {
        let clauses = [("SET", &self.sets), ("ADD", &self.adds), ("REMOVE", &self.removes)];
        let used = clauses.into_iter().filter(|(_, parts)| !parts.is_empty());
        used.map(|(verb, parts)| format!("{verb} {}", parts.join(", "))).collect::<Vec<_>>().join(" ")
    }

    fn collect_names(&self) -> Option<HashMap<String, String>> {
        let mut names =
            collect_attribute_names(self.sets.iter().chain(&self.removes).chain(&self.condition).map(String::as_str));
        names.extend(self.names.clone());
        Some(names).filter(|names| !names.is_empty())
    }
}

/// The SDK's builders share these setters but no trait.
macro_rules! apply_common_fields {
    ($builder:expr, $db:expr, $write:expr) => {
        $builder
            .table_name($db.get_table_name($write.table))
            .set_condition_expression($write.condition.clone())
            .set_expression_attribute_names($write.collect_names())
            .set_expression_attribute_values(Some($write.values.clone()).filter(|values| !values.is_empty()))
            .return_values_on_condition_check_failure(AllOld)
    };
}

/// Evaluates to `Ok(None)` if the write conflicted with a transaction.
macro_rules! send_write {
    ($request:expr, $error:ident, $applied:expr) => {
        match Box::pin($request.send()).await.map_err(SdkError::into_service_error) {
            Ok(output) => Ok(Some(Written::Applied($applied(output.attributes)))),
            Err($error::ConditionalCheckFailedException(exception)) => Ok(Some(Written::Refused(exception.item))),
            Err($error::TransactionConflictException(_)) => Ok(None),
            Err(error) => Err(anyhow::Error::from(error)),
        }
    };
}

impl DynamoDb {
    pub(super) async fn write_record<T: DeserializeOwned>(&self, write: Write) -> Result<Written<T>> {
        Ok(match self.write_item(write).await? {
            Written::Applied(item) => Written::Applied(decode_item(item)?),
            Written::Refused(item) => Written::Refused(item.map(decode_item).transpose()?),
        })
    }

    /// Returns the item that is stored after the write, which is the existing item if the condition failed.
    pub(super) async fn write_or_get<T: DeserializeOwned>(&self, write: Write) -> Result<T> {
        self.write_record(write).await?.into_stored().context("DynamoDB returned no item for a failed condition")
    }

    /// Returns whether the condition held.
    pub(super) async fn try_write(&self, write: Write) -> Result<bool> {
        Ok(self.write_item(write).await?.is_applied())
    }

    async fn write_item(&self, write: Write) -> Result<Written<Item>> {
        let client = &self.clients.dynamodb;
        for attempt_index in 0..MAX_CONFLICT_ATTEMPTS {
            let item = Some(write.item.clone());
            let outcome = match write.kind {
                Kind::Put => {
                    send_write!(
                        apply_common_fields!(client.put_item(), self, write).set_item(item),
                        PutItemError,
                        |_| write.item.clone()
                    )
                }
                Kind::Update => {
                    let request = apply_common_fields!(client.update_item(), self, write).set_key(item);
                    let request =
                        request.update_expression(write.build_expression()).return_values(ReturnValue::AllNew);
                    send_write!(request, UpdateItemError, Option::unwrap_or_default)
                }
                Kind::Delete => {
                    send_write!(
                        apply_common_fields!(client.delete_item(), self, write).set_key(item),
                        DeleteItemError,
                        |_| Item::new()
                    )
                }
            };
            match outcome.with_context(|| format!("writing the table {}", write.table.as_str()))? {
                Some(written) => return Ok(written),
                None => sleep_with_backoff(attempt_index).await,
            }
        }
        bail!("a write to the table {} conflicted with {MAX_CONFLICT_ATTEMPTS} transactions", write.table.as_str())
    }

    pub(super) fn build_transact_item(&self, write: Write) -> Result<TransactWriteItem> {
        let (action, item) = (TransactWriteItem::builder(), Some(write.item.clone()));
        let action = if write.kind == Kind::Put {
            action.put(apply_common_fields!(Put::builder(), self, write).set_item(item).build()?)
        } else {
            let update = apply_common_fields!(Update::builder(), self, write).set_key(item);
            action.update(update.update_expression(write.build_expression()).build()?)
        };
        Ok(action.build())
    }

    /// Applies puts and updates atomically. Returns the index of the first write whose condition failed.
    pub(super) async fn run_transaction(&self, writes: Vec<Write>) -> Result<Option<usize>> {
        let mut request = self.clients.dynamodb.transact_write_items();
        for write in writes {
            request = request.transact_items(self.build_transact_item(write)?);
        }
        for attempt_index in 0..MAX_CONFLICT_ATTEMPTS {
            let cancelled = match Box::pin(request.clone().send()).await.map_err(SdkError::into_service_error) {
                Ok(_) => return Ok(None),
                Err(TransactWriteItemsError::TransactionCanceledException(cancelled)) => cancelled,
                Err(error) => return Err(error).context("running a transaction"),
            };
            let find_reason =
                |code| cancelled.cancellation_reasons().iter().position(|reason| reason.code() == Some(code));
            if let Some(index) = find_reason("ConditionalCheckFailed") {
                return Ok(Some(index));
            } else if find_reason("ValidationError").is_some() {
                return Err(cancelled).context("running a transaction");
            }
            sleep_with_backoff(attempt_index).await;
        }
        bail!("a transaction conflicted or was throttled {MAX_CONFLICT_ATTEMPTS} times")
    }
}
