//! Compiles the configuration file to definitions, and reports every error that is detectable without running a job.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde_json::Value;

use super::{
    Action, BuiltinSource, Catalog, Compiled, ConfigError, ConfigErrors, Definition, HeaderSource, Model, Pipeline,
    Schedule, Schema, Source, SourceKind, Work,
    compile_step::VisibleNames,
    file::{File, JobTypeEntry, SchemaEntry, SourceEntry},
    list_fallback_chain,
    report::{KeyPath, Report, suggest_name},
};
use crate::model::{Span, Time, Usd, limits};

type ReadFile<'a> = &'a mut dyn FnMut(&str) -> Result<String, String>;

const DAY: Duration = Duration::from_secs(86_400);

pub(super) struct Compiler<'a> {
    pub report: Report<'a>,
    pub models: BTreeMap<String, Model>,
    read_file: ReadFile<'a>,
}

pub fn compile(name: &str, text: &str, read_file: ReadFile<'_>) -> Result<Compiled, ConfigErrors> {
    let text = normalize_text(text);
    let mut compiler = Compiler { report: Report::new(name, &text), models: BTreeMap::new(), read_file };
    let compiled = toml::from_str(&text).map(|file| compiler.compile_file(file));
    let compiled = compiled.inspect_err(|error| compiler.report.add_parse_error(error));
    match compiled {
        Ok(compiled) if compiler.report.errors.is_empty() => Ok(compiled),
        _ => Err(ConfigErrors(compiler.report.errors)),
    }
}

/// Removes the byte order mark and converts CRLF to LF, so that a definition's hash does not depend on the editor.
fn normalize_text(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n")
}

impl Compiler<'_> {
    fn compile_file(&mut self, mut file: File) -> Compiled {
        self.compile_models(file.models);
        file.schedules.values_mut().for_each(|schedule| schedule.input.sort_all_objects());
        let definitions: Vec<_> =
            file.job_types.into_iter().map(|(name, entry)| self.compile_job_type(name, entry)).collect();
        for (name, schedule) in &file.schedules {
            self.check_schedule(name, schedule, &definitions);
        }
        self.check_nonzero(
            &KeyPath::default().join("webhooks").join("disable_after"),
            file.webhooks.disable_after as usize,
        );
        let sources =
            file.export_sources.into_iter().map(|(name, entry)| (name.clone(), self.compile_source(&name, entry)));
        let catalog = Catalog {
            export_sources: sources.collect(),
            job_types: definitions.iter().map(|definition| (definition.name.clone(), definition.sha256())).collect(),
            schedules: file.schedules,
            webhooks: file.webhooks,
            retention: file.retention,
        };
        if serde_json::to_vec(&catalog).expect("the catalog serializes to JSON").len() > limits::DEFINITION_BYTES {
            self.report.add(
                &KeyPath::default().join("schedules"),
                "the serialized catalog exceeds 350 KiB",
                "shorten the schedules' `input` values",
            );
        }
        Compiled { catalog, definitions, models: self.models.clone(), warnings: self.report.warnings.clone() }
    }

    pub fn check_entry_name(&mut self, section: &str, name: &str) -> KeyPath {
        let key_path = KeyPath::default().join(section).join(name);
        self.check_name(&key_path, name);
        key_path
    }

    pub fn check_name(&mut self, key_path: &KeyPath, name: &str) {
        // The message omits `name`, because a secret's value is sometimes pasted instead of its name.
        if !limits::is_name(name) {
            self.report.add(key_path, "invalid name", "use 1 to 64 of A-Z a-z 0-9 _ -");
        }
    }

    pub fn check_secret_name(&mut self, key_path: &KeyPath, name: &str) {
        if name.starts_with("sk-") {
            self.report.add(
                key_path,
                "expected the name of a secret, but the value looks like an API key",
                "use a name here, and store the key with `jobspine secrets set NAME`",
            );
        } else {
            self.check_name(key_path, name);
        }
    }

    pub fn check_nonzero(&mut self, key_path: &KeyPath, number: usize) -> usize {
        if number == 0 {
            self.report.add(key_path, "must be at least 1, but is 0", "use a positive integer, or remove the key");
        }
        number
    }

    pub fn check_url(&mut self, key_path: &KeyPath, url: &str) {
        let is_valid = |url: url::Url| matches!(url.scheme(), "http" | "https") && url.password().is_none();
        if !url::Url::parse(url).is_ok_and(is_valid) || url.contains("{{") {
            self.report.add(key_path, "invalid http or https URL", "use an absolute URL with no password or template");
        }
    }

    pub fn load_file(&mut self, key_path: &KeyPath, path: &str) -> Option<String> {
        let fix = "name a UTF-8 file, relative to the configuration's directory";
        let text = (self.read_file)(path);
        text.map(|text| normalize_text(&text))
            .map_err(|error| self.report.add(key_path, format!("cannot read {path}: {error}"), fix))
            .ok()
    }

    /// `sort_keys` is applied to an inline schema, so that its hash does not depend on an order that has no effect.
    pub fn load_schema(&mut self, key_path: &KeyPath, entry: SchemaEntry, sort_keys: fn(&mut Value)) -> Value {
        let schema = match entry {
            SchemaEntry::Inline(table) => {
                let mut schema = Value::Object(table);
                sort_keys(&mut schema);
                Some(schema)
            }
            SchemaEntry::Path(file) => self.load_file(key_path, &file).and_then(|text| {
                let report = |error: serde_json::Error| {
                    let (message, fix) = (format!("not JSON: {error}"), "correct the JSON".to_owned());
                    self.report.errors.push(ConfigError { file, line: error.line(), message, fix });
                };
                serde_json::from_str(&text).map_err(report).ok()
            }),
        };
        let schema = schema.unwrap_or(Value::Bool(true));
        if let Err(error) = Schema::compile(&schema) {
            self.report.add(
                key_path,
                format!("invalid JSON Schema: {error}"),
                "correct the schema, which must not refer to other files",
            );
        }
        schema
    }

    pub fn check_headers(&mut self, table_path: &KeyPath, headers: &BTreeMap<String, HeaderSource>) {
        for (name, source) in headers {
            let key_path = table_path.join(name);
            let (HeaderSource::Text(text) | HeaderSource::Secret { prefix: text, .. }) = source;
            if http::HeaderName::try_from(name).is_err()
                || http::HeaderValue::try_from(text).is_err()
                || text.contains("{{")
            {
                self.report.add(
                    &key_path,
                    "invalid header name or value",
                    r#"use one line of plain text, or { secret = "NAME" }"#,
                );
            }
            if let HeaderSource::Secret { secret, .. } = source {
                self.check_secret_name(&key_path, secret);
            }
        }
    }

    fn compile_job_type(&mut self, name: String, entry: JobTypeEntry) -> Definition {
        let key_path = self.check_entry_name("job_types", &name);
        if entry.schemas.is_empty() {
            self.report.add(
                &key_path.join("schemas"),
                "at least one schema version is required",
                r#"add one, as in { "1" = "input.schema.json" }"#,
            );
        }
        let mut schemas = BTreeMap::new();
        for (version, schema) in entry.schemas {
            let schema = self.load_schema(&key_path.join("schemas").join(&version), schema, Value::sort_all_objects);
            schemas.insert(version, schema);
        }
        self.check_nonzero(&key_path.join("retry").join("attempts"), entry.retry.attempts as usize);
        if let Some(budget) = entry.budget_usd.filter(|budget| *budget < Usd::ZERO) {
            self.report.add(
                &key_path.join("budget_usd"),
                format!("must not be negative, but is {budget}"),
                "use zero or more",
            );
        }
        let mut visible = VisibleNames::default();
        let steps = entry.steps.into_iter().enumerate();
        let steps: Vec<_> = steps
            .filter_map(|(index, step)| self.compile_step(&key_path.join("steps").join(index), step, &mut visible))
            .collect();
        self.check_expression(&key_path.join("result"), entry.result.as_deref(), &visible);
        self.check_expression(&key_path.join("units"), entry.units.as_deref(), &visible);
        if entry.result.is_some() && visible.steps.is_empty() {
            self.report.add(
                &key_path.join("result"),
                "`result` requires at least one step",
                "add a step, such as a `value`",
            );
        }

        let mut models = self.models.clone();
        let (work, total_sleep) = match entry.handler {
            Some(handler) => {
                if !steps.is_empty() {
                    self.report.add(
                        &key_path.join("handler"),
                        "`handler` and `steps` are mutually exclusive",
                        "remove one of them",
                    );
                }
                (Work::Handler(handler), 29 * DAY)
            }
            None => {
                let actions = || steps.iter().map(|step| &step.action);
                let chains = actions().flat_map(|action| match action {
                    Action::Prompt(prompt) => list_fallback_chain(&self.models, &prompt.model),
                    _ => Vec::new(),
                });
                let used_names = BTreeSet::from_iter(chains.map(|(name, _)| name));
                models.retain(|name, _| used_names.contains(name.as_str()));
                let total_sleep = actions()
                    .filter_map(|action| if let Action::Sleep(span) = action { Some(span.0) } else { None })
                    .sum();
                if entry.timeout.is_some_and(|timeout| timeout.0.is_zero()) {
                    self.report.add(&key_path.join("timeout"), "must be greater than 0s", "use a longer timeout");
                }
                let pipeline = Pipeline { steps, result: entry.result };
                (if pipeline.steps.is_empty() { Work::Unimplemented } else { Work::Pipeline(pipeline) }, total_sleep)
            }
        };
        let timeout = entry.timeout.unwrap_or(Span(DAY + total_sleep));
        let (budget_usd, retry, units) = (entry.budget_usd, entry.retry, entry.units);
        let definition = Definition { name, schemas, models, budget_usd, timeout, retry, units, work };
        if definition.to_json().len() > limits::DEFINITION_BYTES {
            self.report.add(&key_path, "the serialized definition exceeds 350 KiB", "shorten its schemas and prompts");
        }
        definition
    }

    fn check_schedule(&mut self, name: &str, schedule: &Schedule, definitions: &[Definition]) {
        let key_path = self.check_entry_name("schedules", name);
        self.check_nonzero(&key_path.join("max_catch_up"), schedule.max_catch_up);
        if schedule.starts_at.is_some() {
            self.report.add(
                &key_path.join("starts_at"),
                "cannot be set: a schedule starts when it is applied",
                "remove this key",
            );
        }
        let cron_fix = "write minute, hour, day, month and weekday, as in \"0 3 * * *\"";
        if let Err(error) = schedule.get_time_zone() {
            self.report.add(&key_path.join("tz"), error, "use a name such as \"Europe/Berlin\" or \"UTC\"");
        } else {
            match schedule.list_occurrences(Time::from(jiff::Timestamp::now())).map(|mut times| times.next()) {
                Ok(Some(_)) => {}
                Ok(None) => self.report.add(
                    &key_path.join("cron"),
                    format!("`{}` has no future occurrence", schedule.cron),
                    cron_fix,
                ),
                Err(error) => self.report.add(&key_path.join("cron"), error, cron_fix),
            }
        }
        let Some(definition) = definitions.iter().find(|definition| definition.name == schedule.job_type) else {
            let fix = suggest_name(&schedule.job_type, definitions.iter().map(|definition| definition.name.as_str()));
            return self.report.add(
                &key_path.join("job_type"),
                format!("unknown job type `{}`", schedule.job_type),
                fix,
            );
        };
        let Some(schema) = definition.schemas.get(&schedule.schema_version) else {
            let fix = suggest_name(&schedule.schema_version, definition.schemas.keys().map(String::as_str));
            let message =
                format!("job type `{}` has no schema version `{}`", schedule.job_type, schedule.schema_version);
            return self.report.add(&key_path.join("schema_version"), message, fix);
        };
        if let Ok(Err(violation)) = Schema::compile(schema).map(|schema| schema.check(&schedule.input.to_string())) {
            self.report.add(&key_path.join("input"), violation, "make `input` valid against the job type's schema");
        }
    }

    fn compile_source(&mut self, name: &str, entry: SourceEntry) -> Source {
        let key_path = self.check_entry_name("export_sources", name);
        if BuiltinSource::ALL.iter().any(|builtin| builtin.name() == name) {
            self.report.add(&key_path, format!("`{name}` is the name of a built-in source"), "use a different name");
        }
        if entry.columns.is_empty() || entry.columns.iter().collect::<BTreeSet<_>>().len() < entry.columns.len() {
            self.report.add(
                &key_path.join("columns"),
                "must be non-empty and have no duplicates",
                "list each column once",
            );
        }
        let max_part_bytes = entry.max_part_bytes.unwrap_or(limits::DEFAULT_PART_BYTES);
        if !(1..=limits::PART_BYTES).contains(&max_part_bytes) {
            self.report.add(
                &key_path.join("max_part_bytes"),
                format!("{max_part_bytes} is out of range"),
                format!("use 1 to {}", limits::PART_BYTES),
            );
        }
        let kind = match (entry.table, entry.handler) {
            (Some(table), None) => {
                if entry.tenant_key.is_some() == entry.no_tenant {
                    let fix =
                        "set `tenant_key` to the partition key, or `no_tenant = true` for an operator-only source";
                    let message =
                        format!("export source `{name}` must set exactly one of `tenant_key` and `no_tenant = true`");
                    self.report.add(&key_path, message, fix);
                }
                SourceKind::Table { table, index: entry.index, tenant_key: entry.tenant_key, time_key: entry.time_key }
            }
            (None, Some(handler)) => SourceKind::Handler(handler),
            _ => {
                let message = format!("export source `{name}` must set exactly one of `table` and `handler`");
                self.report.add(&key_path, message, "set `table` for a DynamoDB table, or `handler` for Rust code");
                SourceKind::Handler(String::new())
            }
        };
        Source { kind, columns: entry.columns, max_part_bytes, scoped: !entry.no_tenant }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compile_text(text: &str) -> Result<Compiled, ConfigErrors> {
        compile("jobspine.toml", text, &mut |_| Err("file not found".to_owned()))
    }

    #[test]
    fn one_report_lists_every_error_with_its_line_and_fix() {
        let text = r#"[models.fast]
            provider = "openai"
            model = "m"
            api_key_secret = "sk-example"
            price = { ref = "r", input = "1", output = "2" }
            [job_types.summary]
            schemas = { "1" = "input.json" }
            budget_usd = "-1"
            [[job_types.summary.steps]]
            name = "parts"
            model = "fsat"
            prompt = "{{ item }}"
            [[job_types.summary.steps]]
            name = "merge"
            value = "steps.prts"
            concurrency = 2
            [export_sources.invoices]
            table = "invoices"
            columns = ["id"]"#;
        insta::assert_snapshot!(compile_text(text).unwrap_err(), @r"
        jobspine.toml:4: models.fast.api_key_secret: expected the name of a secret, but the value looks like an API key
          fix: use a name here, and store the key with `jobspine secrets set NAME`
        jobspine.toml:7: job_types.summary.schemas.1: cannot read input.json: file not found
          fix: name a UTF-8 file, relative to the configuration's directory
        jobspine.toml:8: job_types.summary.budget_usd: must not be negative, but is -1
          fix: use zero or more
        jobspine.toml:12: job_types.summary.steps.0.prompt: `item` does not exist at this point
          fix: use one of: input, steps, job
        jobspine.toml:11: job_types.summary.steps.0.model: unknown model `fsat`
          fix: did you mean `fast`?
        jobspine.toml:16: job_types.summary.steps.1.concurrency: `concurrency` requires `for_each`
          fix: add `for_each`, or remove `concurrency`
        jobspine.toml:15: job_types.summary.steps.1.value: `steps.prts` does not exist at this point
          fix: did you mean `parts`?
        jobspine.toml:17: export_sources.invoices: export source `invoices` must set exactly one of `tenant_key` and `no_tenant = true`
          fix: set `tenant_key` to the partition key, or `no_tenant = true` for an operator-only source
        ");
    }

    #[test]
    fn parse_errors_suggest_a_fix() {
        for (text, expected_line, expected_fix) in [
            ("[webhooks]\ndisable_aftr = 1", 2, "did you mean `disable_after`?"),
            ("\n[models.fast]\nmodel = 'm'", 2, "add `provider = …` to this table"),
            ("\n\n[models", 3, "correct this line; docs/configuration.md shows every key"),
        ] {
            let error = compile_text(text).unwrap_err().0.remove(0);
            assert_eq!((error.line, error.fix.as_str()), (expected_line, expected_fix), "{text}");
        }
    }

    #[test]
    fn the_default_timeout_is_one_day_plus_sleeps_or_thirty_days_for_a_handler() {
        for (work, expected) in [
            ("steps = [{ name = 'a', sleep = '2d' }, { name = 'b', sleep = '1h' }]", "73h"),
            ("handler = 'run'", "30d"),
        ] {
            let compiled = compile_text(&format!("[job_types.test]\nschemas.1 = {{}}\n{work}")).unwrap();
            assert_eq!(compiled.definitions[0].timeout.to_string(), expected);
        }
    }
}
