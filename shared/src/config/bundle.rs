use std::{collections::BTreeMap, path::Path};

use anyhow::Context;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Catalog, ConfigErrors, Definition, Model, compile::compile};

/// The text of a `jobspine.toml`, with the schema and prompt files that it references.
///
/// A stack can apply a bundle without access to the file system. [`Bundle::read`] loads one from disk, and a test can
/// build one in memory:
///
/// ```
/// use jobspine::Bundle;
///
/// let mut bundle = Bundle::new(
///     r#"
///     [job_types.echo]
///     schemas = { "1" = "input.schema.json" }
///     steps = [{ name = "echo", value = "input" }]
///     "#,
/// );
/// bundle.files.insert("input.schema.json".into(), r#"{"type": "string"}"#.into());
/// # assert_eq!(bundle.compile().unwrap().definitions[0].name, "echo");
/// ```
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(description = "The text of a configuration file, with the files that it references.")]
pub struct Bundle {
    /// The text of the configuration file.
    pub toml: String,
    /// The text of each referenced file, keyed by its path exactly as the configuration writes it.
    #[serde(default)]
    pub files: BTreeMap<String, String>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Compiled {
    pub catalog: Catalog,
    pub definitions: Vec<Definition>,
    /// Every `[models]` entry, including those that no job type uses.
    pub models: BTreeMap<String, Model>,
    pub warnings: Vec<String>,
}

impl Bundle {
    /// Creates a bundle with no files. `toml` is not validated until the bundle is applied.
    pub fn new(toml: impl Into<String>) -> Self {
        Self { toml: toml.into(), files: BTreeMap::new() }
    }

    /// Reads and validates the configuration at `path`, and the files that it references relative to its directory.
    ///
    /// Fails if a file cannot be read or the configuration is invalid. Each validation error has a file, a line and a
    /// suggested fix.
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let toml = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
        let mut files = BTreeMap::new();
        compile(&path.display().to_string(), &toml, &mut |name| {
            let text = std::fs::read_to_string(path.with_file_name(name)).map_err(|error| error.to_string())?;
            files.insert(name.to_owned(), text.clone());
            Ok(text)
        })?;
        Ok(Self { toml, files })
    }

    /// Validates the bundle, and compiles it to a catalog and definitions.
    #[doc(hidden)]
    pub fn compile(&self) -> Result<Compiled, ConfigErrors> {
        compile("jobspine.toml", &self.toml, &mut |name| {
            self.files.get(name).cloned().ok_or_else(|| "the file is not in the bundle".to_owned())
        })
    }
}
