use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::config::Schema;

fn adapt_schema(schema: &Value, provider: Provider) -> Result<NativeSchema, Unsupported> {
    NativeSchema::adapt(schema, &crate::test_support::build_model(json!({"provider": provider})))
}

fn render_schema(schema: Value, provider: Provider) -> String {
    adapt_schema(&schema, provider).map_or_else(str::to_owned, |native| native.schema.to_string().replace('"', ""))
}

#[test]
fn only_claude_moves_bounds_to_the_description() {
    let schema = json!({"required": ["minimum"], "properties": {
        "minimum": {"type": "integer", "description": "Age.", "maximum": 9, "format": "uint8"},
    }});
    insta::assert_snapshot!(
        render_schema(schema.clone(), Provider::OpenAi),
        @r"{type:object,properties:{minimum:{type:integer,description:Age. {\format\:\uint8\},maximum:9}},required:[minimum],additionalProperties:false}"
    );
    assert!(render_schema(schema, Provider::Anthropic).contains(r"description:Age. {\maximum\:9,\format\:\uint8\}}"));
}

#[test]
fn references_and_intersections_are_normalized() {
    let described = json!({"$ref": "#/definitions/A%3CT%3E", "description": "d"});
    let schema = json!({
        "allOf": [{"properties": {"z": described}, "required": ["z"]}, {"properties": {"a": {"$ref": "#/allOf/0/properties/z"}}}],
        "definitions": {"A<T>": {"const": "x"}, "Unused": {}},
    });
    insta::assert_snapshot!(
        render_schema(schema, Provider::OpenAi),
        @"{type:object,properties:{z:{anyOf:[{$ref:#/$defs/A_T_}],description:d},a:{anyOf:[{$ref:#/$defs/z},{type:null}]}},required:[z,a],additionalProperties:false,$defs:{A_T_:{type:string,enum:[x]},z:{anyOf:[{$ref:#/$defs/A_T_}],description:d}}}"
    );
}

#[test]
fn what_a_schema_mode_cannot_express_is_named() {
    let recursive = json!({"properties": {"children": {"items": {"$ref": "#"}}}});
    assert!(adapt_schema(&recursive, Provider::OpenAi).is_ok());
    for (schema, expected) in [
        (recursive, "a recursive schema"),
        (json!({"type": "object", "additionalProperties": {"type": "integer"}}), "a map or an open object"),
        (json!({"type": "object", "properties": {}, "required": ["a"]}), "a map or an open object"),
        (json!({"type": "array", "prefixItems": [{"type": "string"}]}), "a tuple"),
        (json!({"type": "array", "items": [{"type": "string"}]}), "a tuple"),
        (json!({"properties": {"a": true}}), "a value of any type"),
        (json!({"allOf": [{"$ref": "#"}, {"$ref": "#"}]}), "a schema this large or deep"),
    ] {
        assert_eq!(render_schema(schema, Provider::Anthropic), expected);
    }
}

#[test]
fn merging_stops_before_it_grows_exponentially() {
    let mut schema = json!({"$ref": "#/$defs/6", "$defs": {"0": {"anyOf": vec![json!({"type": "null"}); 10]}}});
    for level in 1..=6 {
        schema["$defs"][level.to_string()] =
            json!({"allOf": vec![json!({"$ref": format!("#/$defs/{}", level - 1)}); 2]});
    }
    assert_eq!(render_schema(schema, Provider::OpenAi), "a schema this large or deep");
}

#[test]
fn a_response_loses_its_wrapper_and_only_its_placeholder_nulls() {
    let build_branch = |kind: &str, note_type: Value| json!({"properties": {"kind": {"const": kind}, "note": {"type": note_type}}, "required": ["kind"]});
    let items = json!({"oneOf": [build_branch("a", json!("number")), build_branch("b", json!(["number", "null"]))]});
    let native = adapt_schema(&json!({"items": items}), Provider::OpenAi).unwrap();
    let response = r#"{"value": [{"kind": "a", "note": null}, {"kind": "b", "note": null}, {"kind":"a","note":89000000000000000001}]}"#;
    assert_eq!(
        native.restore_response(response).unwrap(),
        r#"[{"kind":"a"},{"kind":"b","note":null},{"kind":"a","note":89000000000000000001}]"#
    );
    assert_eq!(native.restore_response(r#"[{"kind": "a"}]"#), None);
}

fn generate_schema() -> impl Strategy<Value = Value> {
    let leaves = [
        json!({"type": "integer"}),
        json!({"type": ["string", "null"]}),
        json!({"$ref": "#/$defs/leaf", "title": "t"}),
    ];
    let tree = prop::sample::select(leaves.to_vec()).prop_recursive(3, 12, 2, |subschema| {
        (0..5, subschema.clone(), subschema).prop_map(|(kind, left, right)| match kind {
            0 => json!({"type": "object", "properties": {"a": left, "b": right}, "required": ["a"]}),
            1 => json!({"type": ["array", "null"], "items": left}),
            2 => json!({"anyOf": [{"properties": {"left": left}, "required": ["left"]}, {"type": "array", "items": right}]}),
            3 => json!({"allOf": [{"type": "object", "properties": {"a": left}}, {"properties": {"c": right}}]}),
            _ => json!({"properties": {"d": left}, "oneOf": [{"properties": {"e": right}, "required": ["e"]}]}),
        })
    });
    tree.prop_map(|mut schema| {
        schema["$defs"] = json!({"leaf": {"enum": [1, 2]}});
        schema
    })
}

/// Generates what a model in strict mode could write, and asserts strict mode's rules on the way.
fn generate_instance(schema: &Value, root: &Value, rng: &mut fastrand::Rng) -> Value {
    assert!(["oneOf", "allOf", "const"].iter().all(|keyword| schema.get(keyword).is_none()), "{schema}");
    if let Some(reference) = schema["$ref"].as_str() {
        assert_eq!(schema.as_object().unwrap().len(), 1);
        return generate_instance(root.pointer(&reference[1..]).unwrap(), root, rng);
    } else if let Some(branches) = schema["anyOf"].as_array() {
        return generate_instance(rng.choice(branches).unwrap(), root, rng);
    }
    match schema["type"].as_array().map_or(&schema["type"], |types| rng.choice(types).unwrap()).as_str().unwrap() {
        "object" => {
            let properties = schema["properties"].as_object().unwrap();
            assert_eq!(
                json!([schema["required"], schema["additionalProperties"]]),
                json!([Vec::from_iter(properties.keys()), false])
            );
            properties.iter().map(|(name, schema)| (name.clone(), generate_instance(schema, root, rng))).collect()
        }
        "array" => json!([generate_instance(&schema["items"], root, rng)]),
        "integer" => json!(1),
        "string" => json!("null"),
        _ => Value::Null,
    }
}

proptest! {
    #![proptest_config(crate::test_support::seeded_config())]

    #[test]
    fn every_strict_response_is_restored_to_a_valid_one(schema in generate_schema(), seed in any::<u64>()) {
        let native = adapt_schema(&schema, Provider::OpenAi).unwrap();
        prop_assert_eq!(&native.schema["type"], "object");
        let response = generate_instance(&native.schema, &native.schema, &mut fastrand::Rng::with_seed(seed)).to_string();
        let restored = native.restore_response(&response).unwrap_or(response);
        prop_assert!(Schema::compile(&schema).unwrap().check(&restored).is_ok(), "{restored}");
    }
}
