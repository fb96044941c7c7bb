//! Renders the tree in a provider's dialect, within that provider's documented limits.

use serde_json::{Map, Value, json};

use super::{Dialect, NativeSchema, Node, Property, Shape, Unsupported, WRAPPER_PROPERTY};
use crate::config::schema_pattern::is_regular_pattern;

const FORMATS: [&str; 9] = ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"];
const OPENAI_BOUNDS: [&str; 9] = [
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
];

#[derive(Default)]
struct Counts {
    properties: usize,
    optional_properties: usize,
    union_properties: usize,
    enum_values: usize,
    max_depth: usize,
}

impl NativeSchema {
    pub(super) fn render(&self) -> Result<Value, Unsupported> {
        let mut counts = Counts::default();
        let mut root = self.render_node(&self.root, usize::from(self.is_wrapped()), &mut counts);
        if self.is_wrapped() {
            let (properties, required) = (json!({WRAPPER_PROPERTY: root}), [WRAPPER_PROPERTY]);
            root = json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false});
        }
        for (name, node) in &self.definitions {
            root["$defs"][name] = self.render_node(node, 1, &mut counts);
        }
        let is_within_limits = match self.dialect {
            Dialect::OpenAi => counts.properties <= 5000 && counts.enum_values <= 1000 && counts.max_depth <= 10,
            Dialect::Claude => counts.optional_properties <= 24 && counts.union_properties <= 16,
        };
        is_within_limits.then_some(root).ok_or("this many properties, enum values or levels")
    }

    fn render_node(&self, node: &Node, depth: usize, counts: &mut Counts) -> Value {
        let mut schema = match &node.shape {
            Shape::Ref(index) => {
                let reference = json!({"$ref": format!("#/$defs/{}", self.definitions[*index].0)});
                // OpenAI rejects any keyword beside `$ref`.
                let needs_union = self.dialect == Dialect::OpenAi && !node.keywords.is_empty();
                if needs_union { json!({"anyOf": [reference]}) } else { reference }
            }
            Shape::Union(branches) => {
                json!({"anyOf": Vec::from_iter(branches.iter().map(|branch| self.render_node(branch, depth, counts)))})
            }
            Shape::Object(properties) => self.render_object(properties, depth + 1, counts),
            Shape::Array(item) => json!({"type": "array", "items": self.render_node(item, depth, counts)}),
            Shape::Scalar(types) if types.len() == 1 => json!({"type": types[0]}),
            Shape::Scalar(types) => json!({"type": types}),
        };
        let mut unsupported = Map::new();
        for (keyword, value) in &node.keywords {
            if self.is_supported(keyword, value) {
                schema[keyword] = value.clone();
            } else {
                unsupported.insert(keyword.clone(), value.clone());
            }
        }
        counts.enum_values += schema["enum"].as_array().map_or(0, Vec::len);
        if !unsupported.is_empty() {
            // The description keeps the removed constraints, so that the model can still satisfy them.
            let description = format!("{} {}", schema["description"].as_str().unwrap_or_default(), json!(unsupported));
            schema["description"] = description.trim().into();
        }
        schema
    }

    fn render_object(&self, properties: &[Property], depth: usize, counts: &mut Counts) -> Value {
        counts.max_depth = counts.max_depth.max(depth);
        let (mut rendered, mut required) = (Map::new(), Vec::new());
        for property in properties {
            let mut schema = self.render_node(&property.node, depth, counts);
            counts.properties += 1;
            counts.optional_properties += usize::from(!property.is_required);
            counts.union_properties += usize::from(schema["anyOf"].is_array() || schema["type"].is_array());
            if self.needs_placeholder(property) {
                match schema.get_mut("anyOf").and_then(Value::as_array_mut) {
                    Some(branches) => branches.push(json!({"type": "null"})),
                    None => schema = json!({"anyOf": [schema, {"type": "null"}]}),
                }
            }
            required.extend((property.is_required || self.dialect == Dialect::OpenAi).then_some(&property.name));
            rendered.insert(property.name.clone(), schema);
        }
        json!({"type": "object", "properties": rendered, "required": required, "additionalProperties": false})
    }

    fn is_supported(&self, keyword: &str, value: &Value) -> bool {
        match (keyword, self.dialect) {
            ("title" | "description" | "enum", _) => true,
            _ if self.is_fine_tuned => false,
            ("format", _) => value.as_str().is_some_and(|format| FORMATS.contains(&format)),
            ("minItems", Dialect::Claude) => *value == 0 || *value == 1,
            (_, Dialect::Claude) => false,
            ("pattern", Dialect::OpenAi) => {
                value.as_str().is_some_and(|it| is_regular_pattern(it) && !it.to_lowercase().contains(r"\p"))
            }
            (_, Dialect::OpenAi) => OPENAI_BOUNDS.contains(&keyword) && value.is_number(),
        }
    }
}
