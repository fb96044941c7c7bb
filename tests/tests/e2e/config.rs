use jobspine::config::Bundle;

const VALID_CONFIG: &str = r#"[models.fast]
provider = "openai"
model = "m"
price = { ref = "r", input = "1", output = "2" }

[job_types.summary]
schemas = { "1" = "s.json" }

[[job_types.summary.steps]]
name = "parts"
model = "fast"
prompt = """a
{{ input.text }}"""

[[job_types.summary.steps]]
name = "merge"
value = "steps.parts"
"#;

fn create_bundle(toml: &str, schema: &str) -> Bundle {
    Bundle { toml: toml.into(), files: [("s.json".into(), schema.into())].into() }
}

#[test]
fn config_error_reports_file_line_and_fix() {
    for (from, to, line, fix) in [
        ("provider =", "provder =", 2, "did you mean `provider`?"),
        ("\"openai\"", "\"opnai\"", 2, "did you mean `openai`?"),
        ("price = {", "# {", 1, "add price = "),
        ("input = \"1\"", "input = 1.5", 4, "in quotes"),
        ("model = \"fast\"", "model = \"fsat\"", 11, "did you mean `fast`?"),
        ("input.text", "item", 12, "`item` does not exist"),
        ("{{ input.text }}", "{{ input.text", 12, "MiniJinja"),
        ("{{ input.text }}", "{% set a = namespace(b=1) %}", 12, "`namespace` does not exist"),
        ("steps.parts", "steps.prts", 17, "did you mean `parts`?"),
        ("steps.parts", "steps.merge", 17, "does not exist at this point"),
        ("name = \"merge\"", "name = \"parts\"", 16, "rename one"),
        ("value = \"steps.parts\"", "sleep = \"soon\"", 17, "a duration"),
        ("value = \"steps.parts\"", "value = \"1\"\nconcurrency = 2", 18, "add `for_each`"),
        ("s.json", "t.json", 7, "cannot read t.json"),
        ("model = \"m\"", "model = \"m\"\napi_key_secret = \"sk-abc\"", 4, "jobspine secrets set"),
    ] {
        let error = create_bundle(&VALID_CONFIG.replace(from, to), "{}").compile().unwrap_err().to_string();
        assert!(
            error.starts_with(&format!("jobspine.toml:{line}: ")) && error.contains(fix) && !error.contains("sk-abc"),
            "{to}: {error}"
        );
    }
    assert!(
        create_bundle(VALID_CONFIG, "{\n\n,}").compile().unwrap_err().to_string().starts_with("s.json:3: not JSON")
    );
    assert!(
        create_bundle(VALID_CONFIG, r#"{"type": "text"}"#)
            .compile()
            .unwrap_err()
            .to_string()
            .contains("invalid JSON Schema")
    );
    assert!(
        Bundle::new("[retention]\njobs = '1d'").compile().unwrap_err().to_string().contains("unknown field `jobs`")
    );
}

#[test]
fn bom_and_crlf_do_not_change_definition() {
    let crlf_bundle = create_bundle(&format!("\u{feff}\r\n{}", VALID_CONFIG.replace('\n', "\r\n")), "\u{feff}{}\r\n");
    assert_eq!(crlf_bundle.compile().unwrap(), create_bundle(VALID_CONFIG, "{}").compile().unwrap());
}
