//! Parses a JSON Schema to a tree, resolving `$ref` and merging `allOf`.

use serde_json::{Map, Value, json};

use super::{Dialect, Node, Property, Shape, Unsupported};

type Keywords = Map<String, Value>;

/// Bounds the work, because merging can grow a schema exponentially.
const MAX_STEPS: usize = 300_000;
const MAX_DEPTH: usize = 48;
const ANNOTATIONS: [&str; 7] = ["title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"];
/// They do not constrain an instance.
const IGNORED_KEYWORDS: [&str; 7] = ["$schema", "$id", "$comment", "$defs", "definitions", "$anchor", "discriminator"];
/// They can require properties that a closed object would forbid.
const CONDITIONAL_KEYWORDS: [&str; 5] = ["if", "dependentSchemas", "dependencies", "$dynamicRef", "$recursiveRef"];
const OBJECT_KEYWORDS: [&str; 5] =
    ["properties", "required", "additionalProperties", "unevaluatedProperties", "patternProperties"];

struct Parser<'a> {
    document: &'a Value,
    dialect: Dialect,
    /// By JSON Pointer. The node is `None` while it is being parsed.
    definitions: indexmap::IndexMap<String, Option<Node>>,
    step_count: usize,
}

pub(super) fn parse_schema(document: &Value, dialect: Dialect) -> Result<(Node, Vec<(String, Node)>), Unsupported> {
    let mut parser = Parser { document, dialect, definitions: Default::default(), step_count: 0 };
    // A provider does not accept a reference as the root.
    let root = parser.flatten(document, 0)?;
    let root = parser.parse_keywords(root, 0)?;
    let mut definitions = Vec::<(String, Node)>::new();
    for (index, (pointer, node)) in parser.definitions.into_iter().enumerate() {
        let mut name =
            pointer.rsplit('/').next().unwrap_or_default().replace(|it: char| !it.is_ascii_alphanumeric(), "_");
        while name.is_empty() || definitions.iter().any(|(used, _)| *used == name) {
            name += &format!("_{index}");
        }
        definitions.push((name, node.expect("every definition has been parsed")));
    }
    Ok((root, definitions))
}

impl<'a> Parser<'a> {
    fn count_steps(&mut self, count: usize, depth: usize) -> Result<(), Unsupported> {
        self.step_count += count;
        (self.step_count <= MAX_STEPS && depth <= MAX_DEPTH).ok_or("a schema this large or deep")
    }

    fn resolve_reference(&self, reference: &Value) -> Result<(String, &'a Value), Unsupported> {
        let pointer = reference.as_str().and_then(|reference| reference.strip_prefix('#'));
        let pointer = pointer.map(|pointer| percent_encoding::percent_decode_str(pointer).decode_utf8_lossy());
        let resolved = pointer.and_then(|pointer| Some((pointer.to_string(), self.document.pointer(&pointer)?)));
        resolved.ok_or("a `$ref` that is not a JSON Pointer")
    }

    /// Returns the keywords of `schema`, merged with those of its `$ref` and its `allOf`.
    fn flatten(&mut self, schema: &Value, depth: usize) -> Result<Keywords, Unsupported> {
        let members = schema
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(keyword, _)| !IGNORED_KEYWORDS.contains(&keyword.as_str()));
        let mut keywords: Keywords = members.map(|(keyword, value)| (keyword.clone(), value.clone())).collect();
        self.count_steps(1 + keywords.values().map(count_values).sum::<usize>(), depth)?;
        let target = keywords.shift_remove("$ref").map(|reference| self.resolve_reference(&reference)).transpose()?;
        let parts = keywords.shift_remove("allOf");
        for part in
            target.map(|(_, target)| target).into_iter().chain(parts.iter().filter_map(Value::as_array).flatten())
        {
            let part = self.flatten(part, depth + 1)?;
            // A union in `part` is copied into each branch of a union in `keywords`.
            let branch_count: usize =
                ["anyOf", "oneOf"].iter().filter_map(|it| Some(keywords.get(*it)?.as_array()?.len())).sum();
            self.count_steps(branch_count * part.values().map(count_values).sum::<usize>(), depth)?;
            merge_keywords(&mut keywords, part);
        }
        Ok(keywords)
    }

    fn parse_node(&mut self, schema: &Value, depth: usize) -> Result<Node, Unsupported> {
        let (annotations, constraints): (Keywords, Keywords) = (schema.as_object().into_iter().flatten())
            .map(|(keyword, value)| (keyword.clone(), value.clone()))
            .partition(|(keyword, _)| ANNOTATIONS.contains(&keyword.as_str()));
        // Older generators put a described reference in an `allOf`.
        let only_part = schema["allOf"].as_array().filter(|parts| parts.len() == 1).and_then(|it| it[0].as_object());
        let reference =
            constraints.get("$ref").or(only_part.filter(|part| part.len() == 1).and_then(|it| it.get("$ref")));
        let Some(reference) = reference.filter(|_| constraints.len() == 1) else {
            let keywords = self.flatten(schema, depth)?;
            return self.parse_keywords(keywords, depth);
        };
        self.count_steps(1, depth)?;
        let (pointer, target) = self.resolve_reference(reference)?;
        let index = match self.definitions.get_full(&pointer) {
            Some((_, _, None)) if self.dialect == Dialect::Claude => return Err("a recursive schema"),
            Some((index, ..)) => index,
            None => {
                let (index, _) = self.definitions.insert_full(pointer, None);
                self.definitions[index] = Some(self.parse_node(target, depth + 1)?);
                index
            }
        };
        Ok(Node { shape: Shape::Ref(index), keywords: annotations })
    }

    fn parse_keywords(&mut self, mut keywords: Keywords, depth: usize) -> Result<Node, Unsupported> {
        if CONDITIONAL_KEYWORDS.iter().any(|keyword| keywords.contains_key(*keyword)) {
            return Err("a conditional subschema");
        }
        if let Some(Value::Array(branches)) = keywords.shift_remove("anyOf").or_else(|| keywords.shift_remove("oneOf"))
        {
            return self.parse_union(keywords, &branches, depth);
        }
        if let Some(value) = keywords.shift_remove("const") {
            keywords.insert("enum".to_owned(), json!([value]));
        }
        let types = list_types(&keywords)?;
        let is_container = |name: &String| name == "object" || name == "array";
        if types.len() > 1 && types.iter().any(is_container) {
            keywords.shift_remove("type");
            let branches = Vec::from_iter(types.iter().map(|name| json!({"type": name})));
            return self.parse_union(keywords, &branches, depth);
        }
        let shape = match types[0].as_str() {
            "object" => Shape::Object(self.parse_properties(&keywords, depth)?),
            "array" if keywords.contains_key("prefixItems") || keywords.get("items").is_some_and(Value::is_array) => {
                return Err("a tuple");
            }
            "array" => {
                Shape::Array(Box::new(self.parse_node(keywords.get("items").unwrap_or(&Value::Null), depth + 1)?))
            }
            _ => Shape::Scalar(types.clone()),
        };
        keywords.retain(|keyword, _| match keyword.as_str() {
            "type" | "items" => false,
            keyword => !OBJECT_KEYWORDS.contains(&keyword) && (types != ["null"] || ANNOTATIONS.contains(&keyword)),
        });
        Ok(Node { shape, keywords })
    }

    /// The constraints beside a union apply to each of its branches.
    fn parse_union(&mut self, keywords: Keywords, branches: &[Value], depth: usize) -> Result<Node, Unsupported> {
        let (annotations, shared): (Keywords, Keywords) =
            keywords.into_iter().partition(|(keyword, _)| ANNOTATIONS.contains(&keyword.as_str()));
        let branches = branches.iter().map(|branch| match shared.is_empty() {
            true => self.parse_node(branch, depth + 1),
            false => self.parse_node(&json!({"allOf": [shared, branch]}), depth + 1),
        });
        Ok(Node { shape: Shape::Union(branches.collect::<Result<_, _>>()?), keywords: annotations })
    }

    fn parse_properties(&mut self, keywords: &Keywords, depth: usize) -> Result<Vec<Property>, Unsupported> {
        let (properties, no_names) = (keywords.get("properties").and_then(Value::as_object), Vec::new());
        let required = keywords.get("required").and_then(Value::as_array).unwrap_or(&no_names);
        let is_declared =
            |name: &Value| properties.zip(name.as_str()).is_some_and(|(all, name)| all.contains_key(name));
        // An object that declares properties and says nothing of others is closed.
        let is_open = match keywords.get("additionalProperties").or(keywords.get("unevaluatedProperties")) {
            Some(additional) => *additional != false,
            None => properties.is_none(),
        };
        if is_open || keywords.contains_key("patternProperties") || !required.iter().all(is_declared) {
            return Err("a map or an open object");
        }
        let properties =
            properties.into_iter().flatten().filter(|(_, schema)| **schema != false).map(|(name, schema)| {
                let is_required = required.iter().any(|required| required == name);
                Ok(Property { name: name.clone(), node: self.parse_node(schema, depth + 1)?, is_required })
            });
        properties.collect()
    }
}

fn count_values(value: &Value) -> usize {
    let members = value.as_object().into_iter().flat_map(Map::values);
    1 + value.as_array().into_iter().flatten().chain(members).map(count_values).sum::<usize>()
}

/// Returns the types that `keywords` states or implies. There is at least one.
fn list_types(keywords: &Keywords) -> Result<Vec<String>, Unsupported> {
    let mut types = Vec::new();
    if let Some(values) = keywords.get("enum").and_then(Value::as_array) {
        for value in values {
            let name = match value {
                Value::Null => "null",
                Value::Bool(_) => "boolean",
                Value::Number(_) if values.iter().any(Value::is_f64) => "number",
                Value::Number(_) => "integer",
                Value::String(_) => "string",
                Value::Array(_) | Value::Object(_) => return Err("a constant that is an array or an object"),
            };
            types.extend((!types.contains(&name)).then_some(name));
        }
    } else if let Some(stated) = keywords.get("type") {
        types.extend(stated.as_array().into_iter().flatten().chain([stated]).filter_map(Value::as_str));
    } else if keywords.contains_key("properties") {
        types.push("object");
    } else if keywords.contains_key("items") || keywords.contains_key("prefixItems") {
        types.push("array");
    }
    (!types.is_empty()).then(|| types.into_iter().map(str::to_owned).collect()).ok_or("a value of any type")
}

/// Adds the constraints of `other` to `merged`. Where both have a keyword that cannot be combined, the first is kept.
fn merge_keywords(merged: &mut Keywords, other: Keywords) {
    for (keyword, value) in other {
        let Some(existing) = merged.get_mut(&keyword) else {
            merged.insert(keyword, value);
            continue;
        };
        match (keyword.as_str(), existing, value) {
            ("properties", Value::Object(existing), Value::Object(properties)) => {
                for (name, schema) in properties {
                    let combine = |first: &mut Value| *first = json!({"allOf": [first.take(), schema.clone()]});
                    existing.entry(name).and_modify(combine).or_insert(schema);
                }
            }
            ("required", Value::Array(existing), Value::Array(names)) => existing.extend(names),
            ("enum", Value::Array(existing), Value::Array(values)) => existing.retain(|it| values.contains(it)),
            ("type", existing @ Value::Array(_), value @ Value::String(_)) => *existing = value,
            ("items", existing, value) => *existing = json!({"allOf": [existing.take(), value]}),
            ("anyOf" | "oneOf", Value::Array(branches), value) => {
                branches.iter_mut().for_each(|branch| *branch = json!({"allOf": [branch.take(), {"anyOf": value}]}));
            }
            _ => {}
        }
    }
}
