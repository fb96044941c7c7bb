//! A JSON document as the schema validator reads it: the text, and 8 bytes for each key and value. Every access counts
//! against a limit, after which containers appear empty, so that validation ends whatever the schema is.

use std::{
    borrow::Cow,
    cell::{Cell, RefCell},
    collections::HashSet,
    hash::{BuildHasher, RandomState},
    sync::OnceLock,
    time::Instant,
};

use jsonschema::{
    JsonType,
    json::{Array, Json, Node, NodeIdentity, Object, cmp},
};
use jsonschema_value::LazyInstance;
use serde_json::{Number, Value};

/// serde_json's limit, so a valid document can always be parsed later.
const MAX_DEPTH: usize = 127;
/// The validator caches the result of a `$ref` for a container, mostly a large one. This keeps that cache under 1M entries.
const MAX_REFERENCE_WEIGHT: usize = 3_600_000;
const LARGE_CONTAINER_WEIGHT: usize = 4;
const LARGE_CONTAINER_TOKENS: usize = 16;
const UNINDEXED_LOOKUPS: usize = 8;

pub(super) struct TapeJson;

#[derive(Clone, Copy)]
struct Token {
    offset: u32,
    /// For a container, the index after its last descendant. Otherwise the offset of the token's end.
    next: u32,
}

pub(super) struct Document<'a> {
    text: &'a str,
    tokens: Vec<Token>,
    shadowed_keys: HashSet<u32>,
    pub max_key_bytes: usize,
    pub remaining_steps: Cell<usize>,
    /// Each violation takes about a kilobyte, and a union collects all of its branches' violations.
    pub remaining_violations: Cell<usize>,
    /// Checked whenever a string is read.
    pub deadline: Option<Instant>,
    key_index: RefCell<KeyIndex>,
    reference_weight: Cell<usize>,
}

/// The keys of the object that was searched last. `required` searches one object once for each of its names.
#[derive(Default)]
struct KeyIndex {
    object_index: usize,
    lookup_count: usize,
    /// The members' values, ordered by name. Empty for the first `UNINDEXED_LOOKUPS` lookups.
    value_indexes: Vec<u32>,
}

#[derive(Clone, Copy)]
pub(super) struct TapeNode<'a> {
    document: &'a Document<'a>,
    index: usize,
}

impl<'a> Document<'a> {
    /// Accepts what `serde_json::Value` accepts.
    pub fn parse(text: &'a str) -> Result<Self, String> {
        serde_json::from_str::<serde::de::IgnoredAny>(text).map_err(|error| error.to_string())?;
        u32::try_from(text.len()).map_err(|_| "the text is over 4 GiB")?;
        let (tokens, shadowed_keys, max_key_bytes, deadline, key_index, reference_weight) = Default::default();
        let (remaining_steps, remaining_violations) = (Cell::new(usize::MAX), Cell::new(usize::MAX));
        let mut document = Self {
            text,
            tokens,
            shadowed_keys,
            max_key_bytes,
            remaining_steps,
            remaining_violations,
            deadline,
            key_index,
            reference_weight,
        };
        let (bytes, mut offset, mut open_indexes) = (text.as_bytes(), 0, Vec::new());
        while let Some(byte) = bytes.get(offset) {
            let start = offset;
            offset += 1;
            match byte {
                b'[' | b'{' if open_indexes.len() == MAX_DEPTH => {
                    return Err(format!("nested more than {MAX_DEPTH} deep"));
                }
                b'[' | b'{' => open_indexes.push(document.tokens.len()),
                b']' | b'}' => {
                    document.close_container(open_indexes.pop().expect("the syntax is valid"));
                    continue;
                }
                b',' | b':' | b' ' | b'\t' | b'\r' | b'\n' => continue,
                b'"' => {
                    let mut has_unicode_escape = false;
                    while bytes[offset] != b'"' {
                        has_unicode_escape |= bytes[offset] == b'\\' && bytes[offset + 1] == b'u';
                        offset += 1 + usize::from(bytes[offset] == b'\\');
                    }
                    offset += 1;
                    if has_unicode_escape && serde_json::from_str::<String>(&text[start..offset]).is_err() {
                        return Err(format!("the string at byte {start} has half of a surrogate pair"));
                    }
                }
                _ => {
                    offset += bytes[offset..]
                        .iter()
                        .take_while(|it| it.is_ascii_alphanumeric() || b"+-.".contains(it))
                        .count();
                    let literal = &text[start..offset];
                    if (literal.len() > 300 || literal.contains(['e', 'E']))
                        && serde_json::from_str::<Value>(literal).is_err()
                    {
                        return Err(format!("the number at byte {start} is out of range"));
                    }
                }
            }
            document.tokens.push(Token { offset: start as u32, next: offset as u32 });
        }
        Ok(document)
    }

    fn close_container(&mut self, index: usize) {
        self.tokens[index].next = self.tokens.len() as u32;
        let container = TapeNode { document: self, index };
        if container.get_first_byte() == b'{' {
            let mut keys =
                Vec::from_iter(container.list_children().step_by(2).map(|key| (key.decode_string(), key.index as u32)));
            keys.sort_unstable();
            let repeated = Vec::from_iter(keys.windows(2).filter(|pair| pair[0].0 == pair[1].0).map(|pair| pair[0].1));
            self.max_key_bytes = keys.iter().map(|(name, _)| name.len()).fold(self.max_key_bytes, usize::max);
            self.shadowed_keys.extend(repeated);
        }
    }

    pub fn root(&'a self) -> TapeNode<'a> {
        TapeNode { document: self, index: 0 }
    }

    /// Returns false once a limit is reached.
    fn count_steps(&self, count: usize) -> bool {
        self.remaining_steps.update(|remaining| remaining.saturating_sub(count));
        self.remaining_steps.get() > 0 && self.remaining_violations.get() > 0
    }
}

#[derive(Clone)]
pub(super) struct Children<'a> {
    next: TapeNode<'a>,
    end_index: usize,
}

impl<'a> Iterator for Children<'a> {
    type Item = TapeNode<'a>;

    fn next(&mut self) -> Option<TapeNode<'a>> {
        let child = Some(self.next).filter(|it| it.index < self.end_index && it.document.count_steps(1))?;
        self.next.index = if child.is_container() { child.get_token().next as usize } else { child.index + 1 };
        Some(child)
    }
}

pub(super) struct Members<'a>(Children<'a>);

impl<'a> Iterator for Members<'a> {
    type Item = (Cow<'a, str>, TapeNode<'a>);

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let (key, value) = (self.0.next()?, self.0.next()?);
            if !key.document.shadowed_keys.contains(&(key.index as u32)) {
                return Some((key.as_string()?, value));
            }
        }
    }
}

impl<'a> TapeNode<'a> {
    /// Ends the validation of the document, which is then rejected.
    pub fn exhaust_steps(&self) {
        self.document.remaining_steps.set(0);
    }

    /// The length of a string's JSON text, or `None` for another type.
    pub fn count_string_bytes(&self) -> Option<usize> {
        self.is_string().then(|| self.get_scalar_text().len())
    }

    fn get_token(&self) -> Token {
        self.document.tokens[self.index]
    }

    fn get_first_byte(&self) -> u8 {
        self.document.text.as_bytes()[self.get_token().offset as usize]
    }

    fn is_container(&self) -> bool {
        matches!(self.get_first_byte(), b'[' | b'{')
    }

    fn get_scalar_text(&self) -> &'a str {
        &self.document.text[self.get_token().offset as usize..self.get_token().next as usize]
    }

    fn decode_string(&self) -> Cow<'a, str> {
        let quoted = self.get_scalar_text();
        match quoted.contains('\\') {
            true => serde_json::from_str::<String>(quoted).expect("`parse` checked the string").into(),
            false => quoted[1..quoted.len() - 1].into(),
        }
    }

    fn list_children(&self) -> Children<'a> {
        Children { next: Self { index: self.index + 1, ..*self }, end_index: self.get_token().next as usize }
    }

    /// Equal values have equal hashes, whatever their key order and number format.
    fn compute_hash(&self, hasher: &RandomState) -> u64 {
        match self.json_type() {
            JsonType::Object => self.members().fold(0, |sum, (name, value)| {
                u64::wrapping_add(sum, hasher.hash_one((name, value.compute_hash(hasher))))
            }),
            JsonType::Array => {
                self.list_children().fold(1, |hash, item| hasher.hash_one((hash, item.compute_hash(hasher))))
            }
            JsonType::String => hasher.hash_one(self.as_string()),
            _ => match self.as_number() {
                Some(number) => {
                    let float = number.as_f64().unwrap_or_default();
                    let integer =
                        number.as_i128().or((float.fract() == 0.0 && float.abs() < 1e30).then_some(float as i128));
                    hasher.hash_one(integer.ok_or(float.to_bits()))
                }
                None => hasher.hash_one(self.get_first_byte()),
            },
        }
    }
}

impl Json for TapeJson {
    type Node<'a> = TapeNode<'a>;
    type PreparedKey = String;
    type StringBuffer = ();

    // A lookup walks the object, so one pass over its members is always cheaper than several lookups.
    const KEYS_PER_LOOKUP: usize = 1 << 16;
    const MEMBERS_PER_PROPERTY: usize = 1 << 16;
    const ACYCLIC: bool = true;

    fn prepare_key(key: &str) -> String {
        key.to_owned()
    }

    fn with_string_node<T>((): &mut (), string: &str, visit: impl FnOnce(TapeNode<'_>) -> T) -> T {
        let text = Value::from(string).to_string();
        visit(Document::parse(&text).expect("serde_json wrote valid JSON").root())
    }
}

impl<'a> Node<'a, TapeJson> for TapeNode<'a> {
    type Object = Self;
    type Array = Self;
    type Number = Number;

    fn as_object(&self) -> Option<Self> {
        (self.json_type() == JsonType::Object).then_some(*self)
    }

    fn as_array(&self) -> Option<Self> {
        (self.json_type() == JsonType::Array).then_some(*self)
    }

    fn as_string(&self) -> Option<Cow<'a, str>> {
        let document = self.is_string().then_some(self.document)?;
        if document.deadline.is_some_and(|deadline| Instant::now() > deadline) {
            document.remaining_steps.set(0);
        }
        Some(if document.count_steps(self.get_scalar_text().len() / 8) { self.decode_string() } else { "".into() })
    }

    fn as_number(&self) -> Option<Number> {
        let text = (self.json_type() == JsonType::Number).then(|| self.get_scalar_text())?;
        if self.document.count_steps(text.len() / 8) { text.parse().ok() } else { Some(0.into()) }
    }

    fn as_boolean(&self) -> Option<bool> {
        (self.json_type() == JsonType::Boolean).then(|| self.get_first_byte() == b't')
    }

    fn is_null(&self) -> bool {
        self.json_type() == JsonType::Null
    }

    fn json_type(&self) -> JsonType {
        self.document.count_steps(1);
        match self.get_first_byte() {
            b'{' => JsonType::Object,
            b'[' => JsonType::Array,
            b'"' => JsonType::String,
            b't' | b'f' => JsonType::Boolean,
            b'n' => JsonType::Null,
            _ => JsonType::Number,
        }
    }

    fn equals_value(&self, expected: &Value) -> bool {
        match expected {
            Value::Array(items) => self.as_array().is_some_and(|array| {
                Array::len(&array) == items.len()
                    && array.elements().zip(items).all(|(node, item)| node.equals_value(item))
            }),
            Value::Object(members) => self.as_object().is_some_and(|object| {
                let is_expected =
                    |(name, node): (Cow<str>, Self)| members.get(&*name).is_some_and(|it| node.equals_value(it));
                Object::len(&object) == members.len() && object.members().all(is_expected)
            }),
            scalar => !self.is_container() && cmp::equal(&self.to_value(), scalar),
        }
    }

    /// A tree takes far more memory than text, so each of its values counts as many steps.
    fn to_value(&self) -> Cow<'a, Value> {
        self.document.count_steps(if self.is_container() { 256 } else { 0 });
        let convert = |node: Self| (node.document.count_steps(256), node.to_value().into_owned()).1;
        Cow::Owned(match self.json_type() {
            JsonType::Object => self.members().map(|(name, node)| (name, convert(node))).collect(),
            JsonType::Array => self.elements().map(convert).collect(),
            JsonType::String => self.as_string().into(),
            JsonType::Boolean => self.as_boolean().into(),
            _ => self.as_number().into(),
        })
    }

    /// A violation never shows its value.
    fn lazy_value(&self) -> LazyInstance<'a> {
        self.document.remaining_violations.update(|remaining| remaining.saturating_sub(1));
        LazyInstance::Deferred { bytes: &[], tag: 0, make: |_, _| Value::Null, cell: OnceLock::new() }
    }

    fn container_identity(&self) -> Option<NodeIdentity> {
        let token_count = self.is_container().then(|| self.get_token().next as usize - self.index)?;
        let weight = if token_count >= LARGE_CONTAINER_TOKENS { LARGE_CONTAINER_WEIGHT } else { 1 };
        self.document.reference_weight.update(|total| total + weight);
        if self.document.reference_weight.get() > MAX_REFERENCE_WEIGHT {
            self.exhaust_steps();
        }
        self.identity()
    }

    fn identity(&self) -> Option<NodeIdentity> {
        Some(NodeIdentity::new(self.document.text.as_ptr() as usize + self.get_token().offset as usize))
    }
}

impl<'a> Object<'a, TapeJson> for TapeNode<'a> {
    type Node = Self;
    type MemberName = Cow<'a, str>;
    type MembersIter = Members<'a>;

    fn len(&self) -> usize {
        self.members().count()
    }

    fn get(&self, key: &String) -> Option<Self> {
        let mut cached = self.document.key_index.borrow_mut();
        if cached.object_index != self.index {
            *cached = KeyIndex { object_index: self.index, ..KeyIndex::default() };
        }
        cached.lookup_count += 1;
        if cached.lookup_count <= UNINDEXED_LOOKUPS {
            return self.members().find(|(name, _)| name == key).map(|(_, value)| value);
        } else if cached.value_indexes.is_empty() {
            let mut members = Vec::from_iter(self.members().map(|(name, value)| (name, value.index as u32)));
            members.sort_unstable();
            cached.value_indexes = members.into_iter().map(|(_, index)| index).collect();
        }
        let compare_name = |index: &u32| {
            Self { index: *index as usize - 1, ..*self }.as_string().unwrap_or_default().as_ref().cmp(key.as_str())
        };
        let position = cached.value_indexes.binary_search_by(compare_name).ok()?;
        Some(Self { index: cached.value_indexes[position] as usize, ..*self })
    }

    fn members(&self) -> Members<'a> {
        Members(self.list_children())
    }
}

impl<'a> Array<'a, TapeJson> for TapeNode<'a> {
    type Node = Self;
    type ElementsIter = Children<'a>;

    fn len(&self) -> usize {
        self.list_children().count()
    }

    fn elements(&self) -> Children<'a> {
        self.list_children()
    }

    /// Two randomly keyed hashes make a false match infeasible, also for a chosen input.
    fn is_unique(&self) -> bool {
        let (hashers, mut hashes) = ([RandomState::new(), RandomState::new()], HashSet::new());
        self.elements().all(|item| hashes.insert(hashers.each_ref().map(|hasher| item.compute_hash(hasher))))
    }
}
