//! The import order of the `jobspine` crate's modules.

use std::{fs, path::Path};

/// Returns the first segment of each path in `source` that starts with `crate::`, outside comments and tests.
fn find_imported_modules(source: &str) -> Vec<String> {
    let code = source.split("#[cfg(test)]\nmod tests").next().unwrap();
    let code: String = code.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    let mut modules = Vec::new();
    for path in code.split("crate::").skip(1) {
        let (mut depth, mut segment, mut is_first_segment) = (0, String::new(), true);
        for character in path.chars() {
            if character.is_alphanumeric() || character == '_' {
                segment.push(character);
                continue;
            } else if !segment.is_empty() && std::mem::take(&mut is_first_segment) {
                modules.push(segment.clone());
            }
            segment.clear();
            depth += i32::from(character == '{') - i32::from(character == '}');
            is_first_segment |= character == ',' && depth == 1;
            if depth == 0 {
                break;
            }
        }
    }
    modules
}

#[test]
fn each_module_imports_only_those_declared_before_it() {
    assert_eq!(find_imported_modules("use crate::{a::{X, Y}, b::Z}; use crate::c::W;"), ["a", "b", "c"]);
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/src");
    let lib = fs::read_to_string(root.join("lib.rs")).unwrap();
    let declared = lib.lines().filter_map(|line| line.trim_prefix("pub ").strip_prefix("mod ")?.strip_suffix(';'));
    let modules = Vec::from_iter(declared.filter(|module| *module != "test_support"));
    let architecture = fs::read_to_string(root.join("../../docs/architecture.md")).unwrap();
    for (index, module) in modules.iter().enumerate() {
        assert!(architecture.contains(&format!("| `{module}/` |")), "docs/architecture.md does not list `{module}/`");
        let mut paths = vec![root.join(module)];
        while let Some(path) = paths.pop() {
            if path.ends_with("tests.rs") {
                continue;
            } else if path.is_dir() {
                paths.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
                continue;
            }
            for imported in find_imported_modules(&fs::read_to_string(&path).unwrap()) {
                assert!(modules[..=index].contains(&imported.as_str()), "{} imports `{imported}`", path.display());
            }
        }
    }
}
