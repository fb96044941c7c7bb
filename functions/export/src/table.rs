//! Converts DynamoDB attributes to cells.

use base64::{Engine, prelude::BASE64_STANDARD as BASE64};
use jobspine::{model::Time, store::AttributeValue};
use serde_json::Value;

use crate::encode::Cell;

pub fn convert_to_cell(attribute: Option<&AttributeValue>) -> Cell<'_> {
    match attribute {
        None | Some(AttributeValue::Null(_)) => Cell::Null,
        Some(AttributeValue::Bool(flag)) => Cell::Bool(*flag),
        Some(AttributeValue::N(digits)) => Cell::Number(digits.into()),
        Some(AttributeValue::S(text)) => Cell::Text(text.into()),
        Some(AttributeValue::B(bytes)) => Cell::Text(BASE64.encode(bytes).into()),
        Some(nested) => Cell::Text(serialize_attribute(nested).into()),
    }
}

/// Does not use `Value`, which would round a 38-digit number. Map keys are sorted, so that the output is deterministic.
fn serialize_attribute(attribute: &AttributeValue) -> String {
    let quote = |text: &str| Value::from(text).to_string();
    let format_array = |items: Vec<String>| format!("[{}]", items.join(","));
    match attribute {
        AttributeValue::Bool(flag) => flag.to_string(),
        AttributeValue::N(digits) => digits.clone(),
        AttributeValue::S(string) => quote(string),
        AttributeValue::B(bytes) => quote(&BASE64.encode(bytes)),
        AttributeValue::Ns(numbers) => format_array(numbers.clone()),
        AttributeValue::Ss(strings) => format_array(strings.iter().map(|string| quote(string)).collect()),
        AttributeValue::Bs(blobs) => format_array(blobs.iter().map(|bytes| quote(&BASE64.encode(bytes))).collect()),
        AttributeValue::L(items) => format_array(items.iter().map(serialize_attribute).collect()),
        AttributeValue::M(members) => {
            let mut members: Vec<String> =
                members.iter().map(|(name, it)| format!("{}:{}", quote(name), serialize_attribute(it))).collect();
            members.sort();
            format!("{{{}}}", members.join(","))
        }
        _ => "null".to_owned(),
    }
}

/// Parses ISO-8601 text or Unix seconds.
pub fn parse_time(attribute: &AttributeValue) -> Option<Time> {
    match attribute {
        AttributeValue::S(text) => text.parse().ok(),
        AttributeValue::N(seconds) => Some(Time::from_millis((seconds.parse::<f64>().ok()? * 1000.0) as i64)),
        _ => None,
    }
}
