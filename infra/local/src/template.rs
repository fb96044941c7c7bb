//! The tables and queues of `template.yaml`, so that they are described once.

use anyhow::{Context, Result};
use serde_json::{Value, json};

pub struct Resources {
    /// Each is a CreateTable request, with the template's `TimeToLiveSpecification` if it has one.
    pub tables: Vec<Value>,
    /// Each is a CreateQueue request. Dead-letter queues come first.
    pub queues: Vec<Value>,
}

pub fn parse_resources(queue_arn_prefix: &str) -> Result<Resources> {
    // As JSON, a tag such as `!Sub x` becomes `{"!Sub": "x"}`.
    let template =
        serde_json::to_value(serde_yaml_ng::from_str::<serde_yaml_ng::Value>(include_str!("../template.yaml"))?)?;
    let all = template["Resources"].as_object().context("the template has no resources")?;
    let of_type = |kind: &'static str| all.values().filter(move |it| it["Type"] == kind).map(|it| &it["Properties"]);
    let local_name = |name: &Value| name["!Sub"].as_str().unwrap_or_default().replace("${AWS::StackName}-", "");

    let tables = of_type("AWS::DynamoDB::Table").map(|properties| {
        let mut table = properties.clone();
        table["TableName"] = local_name(&properties["TableName"]).into();
        table
    });
    let queues = of_type("AWS::SQS::Queue").map(|properties| {
        let mut queue = json!({"QueueName": local_name(&properties["QueueName"]), "Attributes": {}});
        if let Some(target) = properties["RedrivePolicy"]["deadLetterTargetArn"]["!GetAtt"].as_str() {
            let target = local_name(&all[target.trim_end_matches(".Arn")]["Properties"]["QueueName"]);
            let limit = &properties["RedrivePolicy"]["maxReceiveCount"];
            let policy = json!({"deadLetterTargetArn": format!("{queue_arn_prefix}{target}"), "maxReceiveCount": limit});
            queue["Attributes"] = json!({"RedrivePolicy": policy.to_string(), "VisibilityTimeout": properties["VisibilityTimeout"].to_string()});
        }
        queue
    });
    let mut queues: Vec<Value> = queues.collect();
    queues.sort_by_key(|queue| queue["Attributes"]["RedrivePolicy"].is_string());
    Ok(Resources { tables: tables.collect(), queues })
}
