//! A job's input, from a file and from `--set`.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use jobspine::submission::Submission;
use serde_json::{Value, value::RawValue};

use crate::client::Client;

/// The arguments shared by `run` and `jobs submit`.
#[derive(clap::Args)]
pub struct SubmissionArgs {
    pub job_type: String,
    /// [default: the highest]
    #[arg(long)]
    schema_version: Option<String>,
    /// The URL that receives a notification when the job ends
    #[arg(long)]
    webhook_url: Option<String>,
}

/// A job type's version and schema, as the stack publishes them.
pub struct InputSchema<'a> {
    target: &'a SubmissionArgs,
    version: String,
    schema: Value,
}

/// Reads a file, or standard input if `path` is `-`.
pub fn read_text(path: &Path) -> Result<String> {
    let text =
        if path == Path::new("-") { std::io::read_to_string(std::io::stdin()) } else { std::fs::read_to_string(path) };
    Ok(text.with_context(|| format!("cannot read {}", path.display()))?.trim_start_matches('\u{feff}').to_owned())
}

pub fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?)
        .with_context(|| format!("{} is not the JSON that is expected", path.display()))
}

impl SubmissionArgs {
    /// Fetches the input schema. An unknown job type or version is not an error here: the gate rejects it and lists the
    /// valid ones.
    pub async fn fetch_input_schema(&self, client: &Client) -> Result<InputSchema<'_>> {
        let openapi: Value = client.get("/openapi.json").await?;
        let versions = &openapi["x-job-types"][&self.job_type];
        let highest_version = versions
            .as_object()
            .and_then(|schemas| schemas.keys().max_by_key(|version| parse_version_numbers(version)).cloned());
        let version = self.schema_version.clone().or(highest_version).unwrap_or_else(|| "1".to_owned());
        let schema = versions[&version]["$ref"]
            .as_str()
            .and_then(|reference| openapi.pointer(reference.trim_start_matches('#')));
        Ok(InputSchema { target: self, schema: schema.cloned().unwrap_or_default(), version })
    }
}

/// Returns a sort key that orders `1.10` after `1.9`, and `2` after both.
fn parse_version_numbers(version: &str) -> Vec<u64> {
    version.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok()).collect()
}

impl InputSchema<'_> {
    pub fn build_submission(&self, input: &RawValue) -> Result<String> {
        let (job_type, webhook_url) = (self.target.job_type.clone(), self.target.webhook_url.clone());
        Ok(serde_json::to_string(&Submission {
            job_type,
            schema_version: self.version.clone(),
            input,
            webhook_url,
            metadata: None,
        })?)
    }

    /// Applies a `NAME=VALUE` assignment. The value is a string if the schema expects one or if it is not valid JSON.
    /// Dots in the name select nested fields.
    pub fn apply_assignment(&self, input: &mut Value, assignment: &str) -> Result<()> {
        let (path, text) =
            assignment.split_once('=').with_context(|| format!("--set {assignment}: expected NAME=VALUE"))?;
        let (mut field, mut schema) = (input, &self.schema);
        for name in path.split('.') {
            let object =
                field.as_object_mut().ok_or_else(|| anyhow!("--set {path}: `{name}` is not inside an object"))?;
            (field, schema) =
                (object.entry(name).or_insert_with(|| Value::Object(Default::default())), &schema["properties"][name]);
        }
        let expects_string = schema["type"] == "string"
            || schema["type"].as_array().is_some_and(|types| types.contains(&"string".into()));
        *field = serde_json::from_str(text).ok().filter(|_| !expects_string).unwrap_or_else(|| text.into());
        Ok(())
    }
}
