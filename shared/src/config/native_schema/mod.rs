//! Rewrites an output schema to the subset that a provider's schema mode accepts.
//!
//! The schema is parsed to a tree of [`Node`]s, which is rendered for one provider. Every response is validated against
//! the original schema, so a constraint that the tree omits is still enforced.

mod parse;
mod render;
#[cfg(test)]
mod tests;

use indexmap::IndexMap;
use serde_json::{
    Map, Value,
    value::{RawValue, to_raw_value},
};

use super::{Model, Provider};
use crate::model::limits;

/// The property that holds a root that is not an object.
const WRAPPER_PROPERTY: &str = "value";

/// The construct that a schema mode cannot express, as a noun phrase.
type Unsupported = &'static str;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Dialect {
    /// OpenAI's strict mode: the root is an object, and every property is required.
    OpenAi,
    Claude,
}

struct Node {
    shape: Shape,
    /// Annotations, and the constraints that `shape` does not hold.
    keywords: Map<String, Value>,
}

enum Shape {
    /// An index into [`NativeSchema::definitions`].
    Ref(usize),
    Union(Vec<Node>),
    Object(Vec<Property>),
    Array(Box<Node>),
    /// The allowed type names.
    Scalar(Vec<String>),
}

struct Property {
    name: String,
    node: Node,
    is_required: bool,
}

pub struct NativeSchema {
    /// What the provider is sent.
    pub schema: Value,
    dialect: Dialect,
    /// OpenAI's fine-tuned models reject bounds, patterns and formats.
    is_fine_tuned: bool,
    root: Node,
    definitions: Vec<(String, Node)>,
}

impl NativeSchema {
    pub fn adapt(schema: &Value, model: &Model) -> Result<Self, Unsupported> {
        let dialect = match model.provider {
            Provider::OpenAi | Provider::Local => Dialect::OpenAi,
            Provider::Anthropic | Provider::Bedrock => Dialect::Claude,
        };
        let (root, definitions) = parse::parse_schema(schema, dialect)?;
        let is_fine_tuned = model.model.starts_with("ft:");
        let mut adapted = Self { schema: Value::Null, dialect, is_fine_tuned, root, definitions };
        adapted.schema = adapted.render()?;
        Ok(adapted)
    }

    fn is_wrapped(&self) -> bool {
        self.dialect == Dialect::OpenAi && !matches!(self.root.shape, Shape::Object(_))
    }

    /// Converts a response to the adapted schema into one to the original. Returns `None` if nothing changes.
    /// Numbers keep their text.
    pub fn restore_response(&self, json: &str) -> Option<String> {
        if self.dialect == Dialect::Claude {
            return None;
        }
        let members = self.is_wrapped().then(|| parse_members(json)).flatten().filter(|members| members.len() == 1);
        let unwrapped = members.and_then(|members| members.get(WRAPPER_PROPERTY).map(|value| value.get()));
        let cleaned = self.remove_placeholder_nulls(unwrapped.unwrap_or(json), vec![&self.root], 0);
        cleaned.map(|cleaned| cleaned.get().to_owned()).or(unwrapped.map(str::to_owned))
    }

    /// Removes each null that stands for an absent optional property. `json` is an instance of one of `nodes`.
    fn remove_placeholder_nulls(&self, json: &str, nodes: Vec<&Node>, depth: usize) -> Option<Box<RawValue>> {
        if depth > limits::JSON_DEPTH || !json.starts_with(['{', '[']) || !json.contains("null") {
            return None;
        }
        let shapes = self.list_alternatives(nodes).into_iter().map(|node| &node.shape);
        let clean = |value: &RawValue, nodes| {
            self.remove_placeholder_nulls(value.get(), nodes, depth + 1).unwrap_or_else(|| value.to_owned())
        };
        let cleaned = if let Some(members) = parse_members(json) {
            let objects = shapes.filter_map(|shape| if let Shape::Object(it) = shape { Some(it) } else { None });
            let mut matching = objects.filter(|properties| is_instance(&members, properties)).collect::<Vec<_>>();
            matching.sort_by_key(|properties| properties.len());
            let properties = matching.first()?;
            let kept = properties.iter().filter_map(|property| {
                let value = members.get(&property.name)?;
                let is_placeholder = value.get() == "null" && self.needs_placeholder(property);
                (!is_placeholder).then(|| (&property.name, clean(value, vec![&property.node])))
            });
            to_raw_value(&IndexMap::<_, _>::from_iter(kept))
        } else {
            let items = shapes.filter_map(|shape| if let Shape::Array(item) = shape { Some(&**item) } else { None });
            let (items, values) = (Vec::from_iter(items), serde_json::from_str::<Vec<&RawValue>>(json).ok()?);
            to_raw_value(&Vec::from_iter(values.into_iter().map(|value| clean(value, items.clone()))))
        };
        cleaned.ok()
    }

    /// Whether OpenAI is told to write null for the property's absence, although the original does not allow null.
    fn needs_placeholder(&self, property: &Property) -> bool {
        let is_null = |node: &&Node| matches!(&node.shape, Shape::Scalar(types) if types.iter().any(|it| it == "null"));
        self.dialect == Dialect::OpenAi
            && !property.is_required
            && !self.list_alternatives(vec![&property.node]).iter().any(is_null)
    }

    /// Expands references and unions.
    fn list_alternatives<'a>(&'a self, mut pending: Vec<&'a Node>) -> Vec<&'a Node> {
        let (mut alternatives, mut visited) = (Vec::new(), std::collections::HashSet::new());
        while let Some(node) = pending.pop() {
            match &node.shape {
                Shape::Ref(index) => pending.extend(visited.insert(*index).then(|| &self.definitions[*index].1)),
                Shape::Union(branches) => pending.extend(branches.iter().rev()),
                _ => alternatives.push(node),
            }
        }
        alternatives
    }
}

fn parse_members(json: &str) -> Option<IndexMap<String, &RawValue>> {
    serde_json::from_str(json).ok()
}

/// Whether every member is one of `properties`, and every discriminator matches.
fn is_instance(members: &IndexMap<String, &RawValue>, properties: &[Property]) -> bool {
    let is_matching = |property: &&Property| {
        let Some(value) = members.get(&property.name) else { return false };
        let allowed = property.node.keywords.get("enum").and_then(Value::as_array).filter(|_| property.is_required);
        allowed.is_none_or(|allowed| serde_json::from_str(value.get()).is_ok_and(|value| allowed.contains(&value)))
    };
    properties.iter().filter(is_matching).count() == members.len()
}
