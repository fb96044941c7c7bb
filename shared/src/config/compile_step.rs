//! Compiles one step, and validates the variables that its templates reference.

use std::collections::{BTreeSet, HashSet};

use serde_json::Value;

use super::{
    Action, ForEach, Http, Prompt, Step,
    compile::Compiler,
    file::StepEntry,
    report::{KeyPath, suggest_name},
    template,
};
use crate::model::{Span, limits};

/// The variables that are in scope at one step of a pipeline.
#[derive(Default)]
pub struct VisibleNames {
    pub steps: Vec<String>,
    has_item: bool,
}

/// Sorts every table of `schema` except `properties`, whose order is the order in which a model writes the fields.
fn sort_keywords(schema: &mut Value) {
    match schema {
        Value::Array(items) => items.iter_mut().for_each(sort_keywords),
        Value::Object(keywords) => {
            keywords.sort_keys();
            for (keyword, value) in keywords {
                match value {
                    Value::Object(properties) if keyword == "properties" => {
                        properties.values_mut().for_each(sort_keywords)
                    }
                    _ => sort_keywords(value),
                }
            }
        }
        _ => {}
    }
}

impl Compiler<'_> {
    pub fn compile_step(&mut self, key_path: &KeyPath, entry: StepEntry, visible: &mut VisibleNames) -> Option<Step> {
        let name = entry.name.clone();
        self.check_name(&key_path.join("name"), &name);
        if visible.steps.contains(&name) {
            self.report.add(&key_path.join("name"), format!("an earlier step is also named `{name}`"), "rename one");
        }
        if let Some(timeout) = entry.timeout.filter(|timeout| timeout.0.is_zero() || timeout.0 > limits::STEP_TIMEOUT) {
            let fix = format!("use more than 0s and at most {}, to fit one invocation", Span(limits::STEP_TIMEOUT));
            self.report.add(&key_path.join("timeout"), format!("{timeout} is out of range"), fix);
        }
        self.check_unused_keys(key_path, &entry);
        self.check_expression(&key_path.join("when"), entry.when.as_deref(), visible);
        self.check_expression(&key_path.join("for_each"), entry.for_each.as_deref(), visible);
        let max_items = entry.max_items.unwrap_or(1000);
        // A sleep holds nothing that concurrency would limit.
        let default_concurrency = if entry.sleep.is_some() { max_items.max(1) } else { 16 };
        let for_each = entry.for_each.clone().map(|items| ForEach {
            items,
            concurrency: self
                .check_nonzero(&key_path.join("concurrency"), entry.concurrency.unwrap_or(default_concurrency)),
            max_items: self.check_nonzero(&key_path.join("max_items"), max_items),
        });
        let (when, timeout) = (entry.when.clone(), entry.timeout);
        visible.has_item = for_each.is_some();
        let action = self.compile_action(key_path, entry, visible);
        visible.has_item = false;
        visible.steps.push(name.clone());
        Some(Step { name, when, for_each, timeout, action: action? })
    }

    /// Reports each key that has no effect without another key.
    fn check_unused_keys(&mut self, key_path: &KeyPath, entry: &StepEntry) {
        let has_prompt = entry.prompt.is_some() || entry.prompt_file.is_some();
        for (key, is_set, required_key, has_required_key) in [
            ("concurrency", entry.concurrency.is_some(), "for_each", entry.for_each.is_some()),
            ("max_items", entry.max_items.is_some(), "for_each", entry.for_each.is_some()),
            ("model", entry.model.is_some(), "prompt", has_prompt),
            ("system", entry.system.is_some(), "prompt", has_prompt),
            ("max_tokens", entry.max_tokens.is_some(), "prompt", has_prompt),
            ("temperature", entry.temperature.is_some(), "prompt", has_prompt),
            ("reasoning_effort", entry.reasoning_effort.is_some(), "prompt", has_prompt),
            ("output_schema", entry.output_schema.is_some(), "prompt", has_prompt),
            ("body", entry.body.is_some(), "http", entry.http.is_some()),
            ("headers", entry.headers.is_some(), "http", entry.http.is_some()),
            ("on_rerun", entry.on_rerun.is_some(), "http", entry.http.is_some()),
        ] {
            if is_set && !has_required_key {
                self.report.add(
                    &key_path.join(key),
                    format!("`{key}` requires `{required_key}`"),
                    format!("add `{required_key}`, or remove `{key}`"),
                );
            }
        }
    }

    fn compile_action(&mut self, key_path: &KeyPath, mut entry: StepEntry, visible: &VisibleNames) -> Option<Action> {
        match (entry.prompt.take(), entry.prompt_file.take(), entry.value.take(), entry.sleep, entry.http.take()) {
            (Some(prompt), None, None, None, None) => self.compile_prompt(key_path, "prompt", prompt, entry, visible),
            (None, Some(path), None, None, None) => {
                let prompt = self.load_file(&key_path.join("prompt_file"), &path)?;
                self.compile_prompt(key_path, "prompt_file", prompt, entry, visible)
            }
            (None, None, Some(value), None, None) => {
                self.check_expression(&key_path.join("value"), Some(&value), visible);
                Some(Action::Value(value))
            }
            (None, None, None, Some(sleep), None) => Some(Action::Sleep(sleep)),
            (None, None, None, None, Some(url)) => Some(self.compile_http(key_path, url, entry, visible)),
            _ => {
                let fix = "set exactly one of `prompt`, `prompt_file`, `value`, `sleep` and `http`";
                self.report.add(key_path, format!("step `{}` must have exactly one action", entry.name), fix);
                None
            }
        }
    }

    fn compile_prompt(
        &mut self,
        key_path: &KeyPath,
        key: &str,
        prompt: String,
        entry: StepEntry,
        visible: &VisibleNames,
    ) -> Option<Action> {
        self.check_variables(&key_path.join(key), template::list_template_variables(&prompt), visible);
        if let Some(system) = &entry.system {
            self.check_variables(&key_path.join("system"), template::list_template_variables(system), visible);
        }
        self.check_nonzero(&key_path.join("max_tokens"), entry.max_tokens.unwrap_or(1) as usize);
        if let Some(temperature) = entry.temperature.filter(|temperature| !(0.0..=2.0).contains(temperature)) {
            self.report.add(&key_path.join("temperature"), format!("{temperature} is out of range"), "use 0 to 2");
        }
        let output_schema =
            entry.output_schema.map(|schema| self.load_schema(&key_path.join("output_schema"), schema, sort_keywords));
        let model = entry.model.unwrap_or_default();
        if !self.models.contains_key(&model) {
            let message =
                if model.is_empty() { "`model` is missing".into() } else { format!("unknown model `{model}`") };
            self.report.add(
                &key_path.join("model"),
                message,
                suggest_name(&model, self.models.keys().map(String::as_str)),
            );
        }
        let StepEntry { system, max_tokens, temperature, reasoning_effort, .. } = entry;
        let prompt = Prompt { model, system, prompt, max_tokens, temperature, output_schema, reasoning_effort };
        self.check_prompt_parameters(key_path, &prompt);
        Some(Action::Prompt(prompt))
    }

    fn compile_http(&mut self, key_path: &KeyPath, url: String, entry: StepEntry, visible: &VisibleNames) -> Action {
        self.check_url(&key_path.join("http"), &url);
        let body = entry.body.unwrap_or_else(|| if visible.has_item { "item" } else { "input" }.to_owned());
        self.check_expression(&key_path.join("body"), Some(&body), visible);
        let headers = entry.headers.unwrap_or_default();
        self.check_headers(&key_path.join("headers"), &headers);
        Action::Http(Http { url, body, headers, on_rerun: entry.on_rerun.unwrap_or_default() })
    }

    pub fn check_expression(&mut self, key_path: &KeyPath, expression: Option<&str>, visible: &VisibleNames) {
        if let Some(expression) = expression {
            self.check_variables(key_path, template::list_expression_variables(expression), visible);
        }
    }

    fn check_variables(&mut self, key_path: &KeyPath, names: anyhow::Result<HashSet<String>>, visible: &VisibleNames) {
        let fix = "correct the syntax; a prompt is a MiniJinja template, and any other key an expression without {{ }}";
        let names = names.map_err(|error| self.report.add(key_path, error, fix)).unwrap_or_default();
        for name in names.into_iter().collect::<BTreeSet<_>>() {
            let mut parts = name.split('.');
            let (identifier, candidates): (&str, Vec<&str>) = match (parts.next().unwrap_or_default(), parts.next()) {
                ("steps", Some(step)) => (step, visible.steps.iter().map(String::as_str).collect()),
                ("job", Some(field)) => (field, vec!["id", "first_run_id", "tenant"]),
                (root, _) if template::is_global(root) => continue,
                (root, _) => {
                    (root, ["input", "steps", "job"].into_iter().chain(visible.has_item.then_some("item")).collect())
                }
            };
            if !candidates.contains(&identifier) {
                self.report.add(
                    key_path,
                    format!("`{name}` does not exist at this point"),
                    suggest_name(identifier, candidates),
                );
            }
        }
    }
}
