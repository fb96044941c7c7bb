//! Templates and expressions. Only the operator's text is ever compiled; a tenant's is data.

use std::{collections::HashSet, io, sync::LazyLock};

use anyhow::{Result, anyhow, bail, ensure};
use minijinja::{
    Environment, Error, ErrorKind, State, UndefinedBehavior, Value, context,
    machinery::{Token, tokenize},
    value::{Rest, ValueKind, ValueOrKwargs},
};
use serde_json::value::RawValue;

pub use super::lazy_json::from_json;
use crate::model::{JobId, TenantId, limits};

/// The instruction limit of one evaluation: enough to print a few lines for each of 200,000 items.
const FUEL: u64 = 5_000_000;
/// Each assignment can multiply a value's size.
const MAX_ASSIGNMENTS: usize = 8;

static BASE_ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_debug(true);
    environment
});

static BOUNDED_ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(|| {
    let mut environment = BASE_ENVIRONMENT.clone();
    environment.set_fuel(Some(FUEL));
    // A namespace carries a value between loop iterations, so its size could grow exponentially.
    environment.remove_global("namespace");
    environment.remove_global("debug");
    environment.set_formatter(|out, state, value| match value.kind() {
        ValueKind::Map | ValueKind::Seq | ValueKind::Iterable => Ok(out.write_str(to_json(value)?.get())?),
        _ => minijinja::escape_formatter(out, state, value),
    });
    for name in ["join", "replace", "indent", "batch", "slice", "tojson", "string", "pprint", "list"] {
        environment.add_filter(name, move |_: &mut State, arguments: Rest<ValueOrKwargs>| {
            let arguments = arguments.into_values();
            check_growth(name, &arguments)?;
            BASE_ENVIRONMENT.empty_state().apply_filter(name, &arguments)
        });
    }
    environment
});

/// The variables that are available to a template.
#[derive(Clone)]
pub struct Scope {
    input: Value,
    /// An estimate of the memory of `input`.
    pub input_bytes: usize,
    job: Value,
    outputs: Vec<(String, Value)>,
    steps: Value,
}

/// One element of a `for_each`, or a step's output.
pub type Item = Value;

impl Scope {
    pub fn new(input: &RawValue, job_id: &JobId, first_run_id: &JobId, tenant: &TenantId) -> Result<Self> {
        let job = context! { id => job_id.as_str(), first_run_id => first_run_id.as_str(), tenant => tenant.as_str() };
        let (input, input_bytes) = from_json(input)?;
        Ok(Self { input, input_bytes, job, outputs: Vec::new(), steps: context! {} })
    }

    pub fn add_output(&mut self, step: &str, output: Item) {
        self.outputs.push((step.to_owned(), output));
        self.steps = Value::from_pairs(self.outputs.iter().cloned());
    }

    pub fn remove_output(&mut self, step: &str) {
        self.outputs.retain(|(name, _)| name != step);
        self.steps = Value::from_pairs(self.outputs.iter().cloned());
    }

    pub fn last_output(&self) -> Result<Box<RawValue>> {
        to_json(&self.outputs.last().map_or(Value::from(()), |(_, output)| output.clone())).map_err(redact_error)
    }

    pub fn render(&self, template: &str, item: Option<&Item>) -> Result<String> {
        let mut text = BoundedBuffer(Vec::new());
        let template = BOUNDED_ENVIRONMENT.template_from_str(template).map_err(redact_error)?;
        template.render_captured_to(self.build_context(item), &mut text).map_err(redact_error)?;
        Ok(String::from_utf8(text.0)?)
    }

    pub fn evaluate_json(&self, expression: &str, item: Option<&Item>) -> Result<Box<RawValue>> {
        to_json(&self.evaluate(expression, item)?).map_err(redact_error)
    }

    pub fn is_true(&self, expression: &str) -> Result<bool> {
        Ok(self.evaluate(expression, None)?.is_true())
    }

    pub fn evaluate_items(&self, expression: &str, max_items: usize) -> Result<Vec<Item>> {
        let list = self.evaluate(expression, None)?;
        ensure!(matches!(list.kind(), ValueKind::Seq | ValueKind::Iterable), "`{expression}` is not a list");
        let items: Vec<Item> = list.try_iter().map_err(redact_error)?.take(max_items + 1).collect();
        ensure!(items.len() <= max_items, "`{expression}` has more than max_items ({max_items}) items");
        Ok(items)
    }

    fn evaluate(&self, expression: &str, item: Option<&Item>) -> Result<Value> {
        let value = BOUNDED_ENVIRONMENT
            .compile_expression(expression)
            .and_then(|compiled| compiled.eval(self.build_context(item)))
            .map_err(redact_error)?;
        ensure!(!value.is_undefined(), "`{expression}` is undefined");
        Ok(value)
    }

    fn build_context(&self, item: Option<&Item>) -> Value {
        let item = item.cloned().unwrap_or(Value::UNDEFINED);
        context! { input => self.input.clone(), job => self.job.clone(), steps => self.steps.clone(), item }
    }
}

/// Validates a template, and returns the dotted names of the variables that it reads.
pub fn list_template_variables(template: &str) -> Result<HashSet<String>> {
    let tags = template
        .split("{%")
        .skip(1)
        .filter_map(|tag| tag.split(|c: char| !c.is_alphabetic()).find(|word| !word.is_empty()));
    let mut assignments = 0;
    for tag in tags {
        match tag {
            "set" | "with" => assignments += 1,
            "endset" | "endfilter" => {
                bail!("`{tag}` is not supported, because the output that its block captures has no size limit")
            }
            _ => {}
        }
    }
    ensure!(
        assignments <= MAX_ASSIGNMENTS,
        "a template may have at most {MAX_ASSIGNMENTS} `set` and `with` tags, but has {assignments}"
    );
    Ok(BOUNDED_ENVIRONMENT.template_from_str(template).map_err(redact_error)?.undeclared_variables(true))
}

pub fn list_expression_variables(expression: &str) -> Result<HashSet<String>> {
    Ok(BOUNDED_ENVIRONMENT.compile_expression(expression).map_err(redact_error)?.undeclared_variables(true))
}

/// Returns the attribute that follows each mention of `variable` in `source`, or `None` for a mention without one.
/// Unlike the lists above, it omits nothing: MiniJinja's analysis skips the operand of a slice.
pub fn list_mentions<'a>(source: &'a str, is_expression: bool, variable: &str) -> Vec<Option<&'a str>> {
    let tokens = Vec::from_iter(tokenize(source, is_expression, Default::default()).map_while(Result::ok));
    let indexes = (0..tokens.len()).filter(|index| matches!(tokens[*index].0, Token::Ident(name) if name == variable));
    let get_attribute = |index: usize| match tokens.get(index + 1..index + 3) {
        Some([(Token::Dot, _), (Token::Ident(attribute), _)]) => Some(*attribute),
        _ => None,
    };
    indexes.map(get_attribute).collect()
}

pub fn is_global(name: &str) -> bool {
    BOUNDED_ENVIRONMENT.globals().any(|(global, _)| global == name)
}

/// Formats an error without its debug information, which would include the values in scope.
fn redact_error(error: Error) -> anyhow::Error {
    let source_text = error.template_source().zip(error.range()).and_then(|(source, range)| source.get(range));
    let cause = std::error::Error::source(&error).map_or_default(|cause| format!(": {cause}"));
    anyhow!("{error}{cause}{}", source_text.map_or_default(|text| format!(" at `{text}`")))
}

fn build_size_error() -> Error {
    Error::new(ErrorKind::InvalidOperation, format!("the value would be larger than {} bytes", limits::OUTPUT_BYTES))
}

/// Rejects a filter call that would add more than `OUTPUT_BYTES` to its input, before it allocates.
fn check_growth(filter: &str, arguments: &[Value]) -> Result<(), Error> {
    let Some((value, rest)) = arguments.split_first() else { return Ok(()) };
    if value.as_str().is_none() {
        to_json(value)?;
    }
    let get_text = |index: usize| arguments.get(index).and_then(Value::as_str).unwrap_or_default();
    let count = rest.first().and_then(Value::as_usize).unwrap_or(0);
    let added_bytes = match filter {
        "join" => {
            value.len().unwrap_or_else(|| value.try_iter().map_or(0, Iterator::count)).saturating_mul(get_text(1).len())
        }
        "replace" => get_text(0).matches(get_text(1)).count().saturating_mul(get_text(2).len()),
        "indent" => get_text(0).lines().count().saturating_mul(count),
        "batch" | "slice" => count.saturating_mul(size_of::<Value>()),
        _ => 0,
    };
    if added_bytes > limits::OUTPUT_BYTES { Err(build_size_error()) } else { Ok(()) }
}

fn to_json(value: &Value) -> Result<Box<RawValue>, Error> {
    let mut json = BoundedBuffer(Vec::new());
    serde_json::to_writer(&mut json, value).map_err(|error| {
        Error::new(ErrorKind::InvalidOperation, format!("cannot serialize the value as JSON: {error}"))
    })?;
    reject_undefined(value)?;
    Ok(serde_json::from_slice(&json.0).expect("serde_json wrote valid JSON"))
}

/// Strict mode does not detect an undefined value inside a map or a list.
fn reject_undefined(value: &Value) -> Result<(), Error> {
    match value.kind() {
        ValueKind::Undefined => Err(Error::new(ErrorKind::UndefinedError, "a value is undefined")),
        ValueKind::Map => value.try_iter()?.try_for_each(|key| {
            reject_undefined(&value.get_item(&key)?).map_err(|error| {
                Error::new(error.kind(), format!("{} under `{key}`", error.detail().unwrap_or_default()))
            })
        }),
        ValueKind::Seq | ValueKind::Iterable => value.try_iter()?.try_for_each(|item| reject_undefined(&item)),
        _ => Ok(()),
    }
}

/// A buffer that fails a write that would make it exceed `OUTPUT_BYTES`.
struct BoundedBuffer(Vec<u8>);

impl io::Write for BoundedBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > limits::OUTPUT_BYTES {
            return Err(io::Error::other(build_size_error()));
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{json, value::to_raw_value};

    use super::*;

    fn build_scope(input: serde_json::Value) -> Scope {
        Scope::new(&to_raw_value(&input).unwrap(), &JobId::random(), &JobId::random(), &"acme".parse().unwrap())
            .unwrap()
    }

    #[test]
    fn templates_read_every_variable_and_print_collections_as_json() {
        let mut scope = build_scope(json!({"text": "<a & b>", "map": {"z": [1, null], "a": true}}));
        scope.add_output("first", Value::from(7));
        let template = "{{ job.tenant }} {{ input.text }} {{ input.map }} {{ steps.first + item }}";
        let text = scope.render(template, Some(&Value::from(1))).unwrap();
        assert_eq!(text, r#"acme <a & b> {"z":[1,null],"a":true} 8"#);
        assert_eq!(scope.last_output().unwrap().get(), "7");
    }

    #[test]
    fn errors_name_the_cause_and_omit_input_values() {
        let scope = build_scope(json!({"text": "SECRET".repeat(1000)}));
        for (expression, expected) in [
            ("input.absent", "`input.absent` is undefined"),
            ("{'a': [input.absent]}", "undefined under `a`"),
            ("input.text + 1", "unsupported types"),
            ("range(9999) | join(input.text)", "larger than"),
            ("input.text | replace('', input.text)", "larger than"),
            ("input.text | indent(99999999)", "larger than"),
            ("[1] | batch(99999999)", "larger than"),
        ] {
            let error = format!("{:#}", scope.evaluate_json(expression, None).unwrap_err());
            assert!(error.contains(expected) && !error.contains("SECRET"), "{expression}: {error}");
        }
    }

    #[test]
    fn for_each_requires_a_list_of_at_most_max_items() {
        let scope = build_scope(json!([1, 2, 3]));
        assert_eq!(scope.evaluate_items("input", 3).unwrap(), [1, 2, 3].map(Value::from));
        assert_eq!(
            scope.evaluate_items("input", 2).unwrap_err().to_string(),
            "`input` has more than max_items (2) items"
        );
        assert_eq!(scope.evaluate_items("'abc'", 3).unwrap_err().to_string(), "`'abc'` is not a list");
    }

    #[test]
    fn validation_lists_variables_and_limits_assignments() {
        let variables = list_template_variables("{% for row in input.rows %}{{ row.id }}{% endfor %}").unwrap();
        assert_eq!(variables, HashSet::from(["input.rows".to_owned()]));
        for (template, is_valid) in [
            ("{% set a = 1 %}".repeat(MAX_ASSIGNMENTS), true),
            ("{%- set a = 1 %}".repeat(MAX_ASSIGNMENTS + 1), false),
            ("{% set a %}text{% endset %}".to_owned(), false),
            ("{% filter upper %}text{% endfilter %}".to_owned(), false),
        ] {
            assert_eq!(list_template_variables(&template).is_ok(), is_valid, "{template}");
        }
    }

    proptest! {
        #![proptest_config(crate::test_support::seeded_config())]

        #[test]
        fn input_is_rendered_verbatim_and_never_evaluated(text in r#"(\{\{ job \}\}|\{%|[ -~é\n]){0,12}"#) {
            prop_assert_eq!(build_scope(json!(text)).render("{{ input }}", None).unwrap(), text);
        }
    }
}
