use std::fmt;

use toml::de::{DeTable, DeValue};

/// One configuration error, with its location and a suggested fix.
#[derive(Debug, Clone, PartialEq)]
pub struct ConfigError {
    pub file: String,
    pub line: usize,
    pub message: String,
    pub fix: String,
}

#[derive(Debug, Clone, PartialEq)]
pub struct ConfigErrors(pub Vec<ConfigError>);

impl fmt::Display for ConfigErrors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries = self
            .0
            .iter()
            .map(|error| format!("{}:{}: {}\n  fix: {}", error.file, error.line, error.message, error.fix));
        f.write_str(&entries.collect::<Vec<_>>().join("\n"))
    }
}

impl std::error::Error for ConfigErrors {}

/// The table keys and array indexes that identify a value in the file.
#[derive(Clone, Default)]
pub struct KeyPath(Vec<String>);

impl KeyPath {
    pub fn join(&self, key: impl ToString) -> Self {
        Self(self.0.iter().cloned().chain([key.to_string()]).collect())
    }
}

/// Collects errors, so that one run reports all of them.
pub struct Report<'a> {
    file: &'a str,
    text: &'a str,
    pub errors: Vec<ConfigError>,
    pub warnings: Vec<String>,
}

impl<'a> Report<'a> {
    pub fn new(file: &'a str, text: &'a str) -> Self {
        Self { file, text, errors: Vec::new(), warnings: Vec::new() }
    }

    pub fn add(&mut self, key_path: &KeyPath, message: impl fmt::Display, fix: impl fmt::Display) {
        self.add_at_offset(self.find_offset(key_path), format!("{}: {message}", key_path.0.join(".")), fix.to_string());
    }

    pub fn warn(&mut self, key_path: &KeyPath, message: impl fmt::Display) {
        self.warnings.push(format!("{}: {message}", key_path.0.join(".")));
    }

    pub fn add_parse_error(&mut self, error: &toml::de::Error) {
        let message = error
            .message()
            .trim()
            .replace("expected u32", "expected a non-negative integer")
            .replace("expected u64", "expected a non-negative integer")
            .replace("expected usize", "expected a non-negative integer");
        // Serde's message has the unknown name first and then each valid name, all in backticks.
        let mut quoted = message.split('`').skip(1).step_by(2);
        let fix = match quoted.next() {
            Some(unknown_name) if message.starts_with("unknown") => suggest_name(unknown_name, quoted),
            Some(key) if message.starts_with("missing field") => format!("add `{key} = …` to this table"),
            _ => "correct this line; docs/configuration.md shows every key".to_owned(),
        };
        self.add_at_offset(error.span().map_or(0, |span| span.start), message, fix);
    }

    fn add_at_offset(&mut self, offset: usize, message: String, fix: String) {
        let line = self.text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1;
        self.errors.push(ConfigError { file: self.file.to_owned(), line, message, fix });
    }

    /// Returns the byte offset of the value or, if it is absent, of its closest ancestor.
    fn find_offset(&self, key_path: &KeyPath) -> usize {
        let root = DeValue::Table(DeTable::parse_recoverable(self.text).0.into_inner());
        let (mut value, mut offset) = (&root, 0);
        for key in &key_path.0 {
            let get_by_index = || value.get(key.parse::<usize>().ok()?);
            let Some(next) = value.get(key.as_str()).or_else(get_by_index) else { break };
            (value, offset) = (next.get_ref(), next.span().start);
        }
        offset
    }
}

/// Returns a fix that names the candidate most similar to `unknown_name`, or else lists all candidates.
pub fn suggest_name<'a>(unknown_name: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    let candidates: Vec<&str> = candidates.into_iter().collect();
    let similarity = |name: &str| strsim::jaro_winkler(unknown_name, name);
    match candidates.iter().max_by(|a, b| similarity(a).total_cmp(&similarity(b))) {
        Some(best) if similarity(best) > 0.8 => format!("did you mean `{best}`?"),
        Some(_) => format!("use one of: {}", candidates.join(", ")),
        None => "declare it first, or remove it".to_owned(),
    }
}
