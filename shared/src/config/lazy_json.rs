//! Converts JSON to template values. A parsed tree can use fifty times the memory of its text, so a large array or
//! object stores its small members as text, and parses one on each access.

use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap, VecDeque},
    sync::{Arc, Weak},
};

use anyhow::{Result, ensure};
use minijinja::{
    Value,
    value::{Enumerator, Object, ObjectRepr},
};
use serde_json::value::RawValue;

const MAX_SMALL_BYTES: usize = 4096;
/// The recursion limit of serde_json, which does not apply it to a `RawValue`.
const MAX_DEPTH: usize = 128;

/// The memory of a parsed container, for each byte of its text.
const PARSED_BYTES_PER_BYTE: usize = 24;
const BYTES_PER_MAP_KEY: usize = 100;
/// A smaller member takes no more memory parsed than wrapped.
const MIN_WRAPPED_BYTES: usize = 8;
const MAX_CACHED_MEMBERS: usize = 8;

thread_local! {
    /// The members that were read last, newest first. A comparison alternates between two, once for each key.
    static PARSED_MEMBERS: RefCell<VecDeque<(Weak<LazyList>, usize, Value)>> = RefCell::default();
}

/// Also returns an estimate of the value's memory.
pub fn from_json(json: &RawValue) -> Result<(Value, usize)> {
    parse_value(json, 0)
}

fn parse_value(json: &RawValue, depth: usize) -> Result<(Value, usize)> {
    ensure!(depth < MAX_DEPTH, "the JSON is nested more than {MAX_DEPTH} levels deep");
    let text = json.get();
    let is_container = text.starts_with(['[', '{']);
    if text.len() <= MAX_SMALL_BYTES || !is_container {
        return Ok((serde_json::from_str(text)?, text.len() * if is_container { PARSED_BYTES_PER_BYTE } else { 1 }));
    } else if text.starts_with('[') {
        let (list, bytes) = LazyList::new(serde_json::from_str(text)?, depth)?;
        return Ok((Value::from_object(list), bytes));
    }
    let mut members = Vec::from_iter(serde_json::from_str::<BTreeMap<Arc<str>, &RawValue>>(text)?);
    // The values borrow from `text`, so sorting by address restores the source order.
    members.sort_by_key(|(_, value)| value.get().as_ptr());
    let (names, values): (Vec<_>, _) = members.into_iter().unzip();
    let (indexes, (values, bytes)) = (names.iter().cloned().zip(0..).collect(), LazyList::new(values, depth)?);
    let key_bytes: usize = names.iter().map(|name| name.len() + BYTES_PER_MAP_KEY).sum();
    Ok((Value::from_object(LazyMap { names, indexes, values }), bytes + key_bytes))
}

#[derive(Debug, Default)]
struct LazyList {
    /// The concatenated text of the small members.
    text: String,
    end_offsets: Vec<u32>,
    large_members: HashMap<usize, Value>,
}

impl LazyList {
    fn new(members: Vec<&RawValue>, depth: usize) -> Result<(Self, usize)> {
        let (mut list, mut bytes) = (Self::default(), 0);
        for (index, member) in members.into_iter().enumerate() {
            if member.get().len() <= MAX_SMALL_BYTES {
                // `RawValue` accepts lone surrogates and out-of-range numbers, which must fail here and not on access.
                serde_json::from_str::<Value>(member.get())?;
                list.text.push_str(member.get());
            } else {
                let (value, member_bytes) = parse_value(member, depth + 1)?;
                list.large_members.insert(index, value);
                bytes += member_bytes;
            }
            list.end_offsets.push(list.text.len().try_into()?);
        }
        list.text.shrink_to_fit();
        bytes += list.text.len() + size_of_val(&list.end_offsets[..]);
        Ok((list, bytes))
    }

    fn get_text(&self, index: usize) -> Option<&str> {
        let end = *self.end_offsets.get(index)? as usize;
        Some(&self.text[self.end_offsets[..index].last().map_or(0, |end| *end as usize)..end])
    }

    fn get(&self, index: usize) -> Option<Value> {
        self.large_members.get(&index).cloned().or_else(|| serde_json::from_str(self.get_text(index)?).ok())
    }
}

/// A small container in a large list. A filter such as `sort`, and a `for_each`, hold all of a list's members at once.
struct LazyMember(Arc<LazyList>, usize);

impl LazyMember {
    fn parse(&self) -> Value {
        let Self(list, index) = self;
        PARSED_MEMBERS.with_borrow_mut(|cache| {
            let position = cache.iter().position(|it| it.0.as_ptr() == Arc::as_ptr(list) && it.1 == *index);
            let entry = position.and_then(|position| cache.remove(position));
            cache.truncate(MAX_CACHED_MEMBERS - 1);
            cache.push_front(
                entry.unwrap_or_else(|| (Arc::downgrade(list), *index, list.get(*index).unwrap_or_default())),
            );
            cache[0].2.clone()
        })
    }
}

impl std::fmt::Debug for LazyMember {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.parse().fmt(f)
    }
}

impl Object for LazyMember {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        if self.0.get_text(self.1).is_some_and(|text| text.starts_with('[')) {
            ObjectRepr::Seq
        } else {
            ObjectRepr::Map
        }
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.parse().as_object()?.get_value(key)
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(self.parse().try_iter().into_iter().flatten().collect())
    }
}

impl Object for LazyList {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, index: &Value) -> Option<Value> {
        let index = index.as_usize()?;
        let is_wrapped =
            self.get_text(index).is_some_and(|it| it.len() >= MIN_WRAPPED_BYTES && it.starts_with(['[', '{']));
        if is_wrapped { Some(Value::from_object(LazyMember(self.clone(), index))) } else { self.get(index) }
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(self.end_offsets.len())
    }
}

#[derive(Debug)]
struct LazyMap {
    names: Vec<Arc<str>>,
    indexes: HashMap<Arc<str>, usize>,
    values: LazyList,
}

impl Object for LazyMap {
    fn get_value(self: &Arc<Self>, name: &Value) -> Option<Value> {
        self.values.get(*self.indexes.get(name.as_str()?)?)
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        let map = self.clone();
        Enumerator::RevIter(Box::new((0..self.names.len()).map(move |index| map.names[index].clone().into())))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::Value as Json;

    use super::*;

    /// Long strings make their ancestors exceed `MAX_SMALL_BYTES`, so both representations occur at every depth.
    fn generate_json() -> impl Strategy<Value = Json> {
        let generate_string = || prop::collection::vec(any::<char>(), 0..4).prop_map(String::from_iter);
        let leaf = prop_oneof![
            any::<Option<bool>>().prop_map(Json::from),
            any::<i64>().prop_map(Json::from),
            any::<u64>().prop_map(Json::from),
            any::<f64>().prop_map(Json::from),
            generate_string().prop_map(Json::from),
            (MAX_SMALL_BYTES - 8..MAX_SMALL_BYTES + 8).prop_map(|length| Json::from("x".repeat(length))),
        ];
        leaf.prop_recursive(4, 48, 6, move |member| {
            prop_oneof![
                prop::collection::vec(member.clone(), 0..6).prop_map(Json::from),
                prop::collection::vec((generate_string(), member), 0..6).prop_map(Json::from_iter),
            ]
        })
    }

    fn parse_text(text: &str) -> Result<Value> {
        from_json(serde_json::from_str(text).unwrap()).map(|(value, _)| value)
    }

    #[test]
    fn large_documents_are_rejected_where_serde_json_rejects_them() {
        let padding = format!("\"{}\"", "x".repeat(MAX_SMALL_BYTES));
        let nested = format!("{}{padding}{}", "[".repeat(MAX_DEPTH), "]".repeat(MAX_DEPTH));
        for text in [format!("[{padding}, 1e999]"), format!(r#"[{padding}, "\ud800"]"#), nested] {
            assert!(serde_json::from_str::<Json>(&text).is_err());
            assert!(parse_text(&text).is_err());
        }
    }

    #[test]
    fn alternating_between_members_parses_each_once() {
        let list = parse_text(&serde_json::json!(vec![[[1, 2, 3, 4]]; 1000]).to_string()).unwrap();
        let read_nested = |index| list.get_item_by_index(index).unwrap().get_item_by_index(0).unwrap();
        let [first, _, again] = [0, 1, 0].map(|index| read_nested(index).downcast_object::<Vec<Value>>().unwrap());
        assert!(Arc::ptr_eq(&first, &again));
    }

    #[test]
    fn the_last_duplicate_key_takes_precedence() {
        let map = parse_text(&format!(r#"{{"a": 1, "b": "{}", "a": 2}}"#, "x".repeat(MAX_SMALL_BYTES))).unwrap();
        assert_eq!((map.len(), map.get_attr("a").unwrap()), (Some(2), Value::from(2)));
    }

    proptest! {
        #![proptest_config(crate::test_support::seeded_config())]

        #[test]
        fn values_and_key_order_equal_serde_json(json in generate_json()) {
            for text in [json.to_string(), format!("{json:#}")] {
                prop_assert_eq!(serde_json::to_string(&parse_text(&text).unwrap()).unwrap(), json.to_string());
            }
        }
    }
}
