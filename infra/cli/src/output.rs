//! Prints results as tables or, with `--json`, as JSON.

use std::{io::Write, time::Duration};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use serde_json::{Value, json};

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

pub fn print_line(text: impl std::fmt::Display) -> Result<()> {
    Ok(writeln!(std::io::stdout().lock(), "{text}")?)
}

pub fn ignore_closed_pipe(error: anyhow::Error) -> Result<()> {
    let is_closed =
        error.downcast_ref::<std::io::Error>().is_some_and(|it| it.kind() == std::io::ErrorKind::BrokenPipe);
    if is_closed { Ok(()) } else { Err(error) }
}

/// Replaces control characters, so that tenant content cannot inject terminal escape sequences.
pub fn sanitize_text(text: &str) -> String {
    text.chars().map(|c| if c.is_control() && !matches!(c, '\n' | '\t') { '\u{fffd}' } else { c }).collect()
}

pub fn format_value(value: &Value) -> String {
    match value {
        Value::Null => "-".to_owned(),
        Value::String(text) => sanitize_text(text),
        Value::Array(items) if items.iter().all(Value::is_string) => {
            items.iter().map(format_value).collect::<Vec<_>>().join(", ")
        }
        other => sanitize_text(&other.to_string()),
    }
}

/// Starts a spinner, which is drawn only on a terminal.
pub fn start_spinner(message: impl Into<String>) -> ProgressBar {
    let spinner =
        ProgressBar::new_spinner().with_message(message.into()).with_finish(indicatif::ProgressFinish::AndClear);
    spinner.enable_steady_tick(Duration::from_millis(100));
    spinner
}

pub fn create_progress_bar(length: u64, counter_template: &str) -> Result<ProgressBar> {
    Ok(ProgressBar::new(length)
        .with_style(ProgressStyle::with_template(&format!("{{wide_bar}} {counter_template} {{eta}}"))?))
}

impl Output {
    pub fn print_json(self, value: &impl Serialize) -> Result<()> {
        print_line(serde_json::to_string_pretty(value)?)
    }

    /// `columns` is a space-separated list of the rows' fields; `/` selects a nested field.
    pub fn print_table(self, rows: &[Value], columns: &str) -> Result<()> {
        if self.json {
            return self.print_json(&json!({"data": rows}));
        } else if rows.is_empty() {
            eprintln!("(none)");
            return Ok(());
        }
        let cells = |row: &Value| {
            let cell =
                |column: &str| format_value(row.pointer(&format!("/{column}")).unwrap_or_default()).replace('\n', " ");
            let mut cells: Vec<String> = columns.split(' ').map(cell).collect();
            // The last column is not truncated: it does not affect alignment, and often holds a failure reason.
            for cell in cells.iter_mut().rev().skip(1) {
                *cell = console::truncate_str(cell, 100, "…").into_owned();
            }
            cells
        };
        let header = columns.split(' ').map(|column| column.replace('/', " ").to_uppercase()).collect();
        print_aligned([header].into_iter().chain(rows.iter().map(cells)))
    }

    /// Prints an object with one field per line.
    pub fn print_fields(self, object: &Value) -> Result<()> {
        if self.json {
            return self.print_json(object);
        }
        let members = object.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        print_aligned(members.map(|(name, value)| vec![name.clone(), format_value(value)]))
    }

    /// Prints the confirmation of a command that returns no data.
    pub fn print_success(self, message: &str) -> Result<()> {
        if self.json { self.print_json(&json!({"ok": true})) } else { print_line(message) }
    }
}

fn print_aligned(rows: impl Iterator<Item = Vec<String>>) -> Result<()> {
    let mut table = tabwriter::TabWriter::new(Vec::new());
    for row in rows {
        writeln!(table, "{}", row.iter().map(|cell| cell.replace('\t', " ")).collect::<Vec<_>>().join("\t"))?;
    }
    Ok(std::io::stdout().lock().write_all(&table.into_inner()?)?)
}
