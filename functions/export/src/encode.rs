//! Encodes rows as CSV or NDJSON.

use std::{borrow::Cow, io::Write};

use jobspine::{Error, Record, Result, model::Code, submission::exports::Format};
use serde_json::Value;

#[derive(Debug, Clone, PartialEq)]
pub enum Cell<'a> {
    Null,
    Bool(bool),
    /// The number's digits, exactly as in the source.
    Number(Cow<'a, str>),
    Text(Cow<'a, str>),
}

impl<'a> Cell<'a> {
    /// Returns `None` for an array or an object.
    pub fn from_json(value: &'a Value) -> Option<Self> {
        match value {
            Value::Null => Some(Self::Null),
            Value::Bool(flag) => Some(Self::Bool(*flag)),
            Value::Number(number) => Some(Self::Number(number.to_string().into())),
            Value::String(text) => Some(Self::Text(text.into())),
            Value::Array(_) | Value::Object(_) => None,
        }
    }
}

/// Encodes one page of rows.
pub struct Encoder<'a> {
    format: Format,
    columns: &'a [String],
    /// For NDJSON, the bytes that precede each cell: `{"id":`, `,"name":`.
    prefixes: Vec<Vec<u8>>,
    pub bytes: Vec<u8>,
    pub rows: usize,
}

pub fn invalid_row(column: &str, reason: &str) -> Error {
    Error::public(
        Code::ExportRowInvalid,
        format!("the column `{}` {reason}", &column[..column.floor_char_boundary(200)]),
    )
}

impl<'a> Encoder<'a> {
    pub fn new(format: Format, columns: &'a [String]) -> Self {
        let prefix = |(index, name): (usize, &String)| {
            let mut prefix = vec![if index == 0 { b'{' } else { b',' }];
            write_json_text(&mut prefix, name);
            [prefix, b":".into()].concat()
        };
        Self { format, columns, prefixes: columns.iter().enumerate().map(prefix).collect(), bytes: Vec::new(), rows: 0 }
    }

    /// Returns the CSV header line, or no bytes for NDJSON.
    pub fn header(format: Format, columns: &[String]) -> Vec<u8> {
        let mut encoder = Encoder::new(format, columns);
        if format == Format::Csv {
            encoder.write_row(columns.iter().map(|name| Cell::Text(name.into())));
        }
        encoder.bytes
    }

    pub fn columns(&self) -> &'a [String] {
        self.columns
    }

    /// Writes a row. `cells` must have one cell for each column, in column order.
    pub fn write_row<'c>(&mut self, cells: impl Iterator<Item = Cell<'c>>) {
        self.rows += 1;
        let buffer = &mut self.bytes;
        let line_start = buffer.len();
        for (index, cell) in cells.enumerate() {
            match self.format {
                Format::Csv if index > 0 => buffer.push(b','),
                Format::Csv => {}
                Format::Ndjson => buffer.extend_from_slice(&self.prefixes[index]),
            }
            match (&cell, self.format) {
                (Cell::Null, Format::Csv) => {}
                (Cell::Null, Format::Ndjson) => buffer.extend_from_slice(b"null"),
                (Cell::Bool(flag), _) => buffer.extend_from_slice(if *flag { b"true" } else { b"false" }),
                (Cell::Number(digits), _) => buffer.extend_from_slice(digits.as_bytes()),
                (Cell::Text(text), Format::Csv) => write_csv_text(buffer, text),
                (Cell::Text(text), Format::Ndjson) => write_json_text(buffer, text),
            }
        }
        match self.format {
            // Readers skip a blank line, which would lose the row.
            Format::Csv if buffer.len() == line_start => buffer.extend_from_slice(b"\"\"\n"),
            Format::Csv => buffer.push(b'\n'),
            Format::Ndjson => buffer.extend_from_slice(b"}\n"),
        }
    }

    /// Writes a row from a Rust source. `record` must have exactly the `declared` columns.
    pub fn record(&mut self, record: &Record, declared: &[String]) -> Result<()> {
        for column in declared {
            let value = record.get(column).ok_or_else(|| invalid_row(column, "is missing from a row"))?;
            if value.is_array() || value.is_object() {
                return Err(invalid_row(column, "holds a list or a map"));
            }
        }
        if record.len() > declared.len() {
            let extra = record.keys().find(|name| !declared.contains(name));
            return Err(invalid_row(extra.map_or("", String::as_str), "is not declared"));
        }
        self.write_row(self.columns.iter().filter_map(|column| Cell::from_json(&record[column])));
        Ok(())
    }
}

fn write_csv_text(buffer: &mut Vec<u8>, text: &str) {
    let bytes = text.as_bytes();
    // Prevents CSV injection: a spreadsheet would evaluate such text as a formula.
    let formula_escape: &[u8] =
        if matches!(bytes.first(), Some(b'=' | b'+' | b'-' | b'@' | b'\t' | b'\r')) { b"'" } else { b"" };
    // A fold, unlike `any`, has no early exit, and so is vectorised.
    if bytes.iter().fold(false, |found, byte| found | matches!(byte, b',' | b'"' | b'\n' | b'\r')) {
        buffer.push(b'"');
        buffer.extend_from_slice(formula_escape);
        for chunk in bytes.split_inclusive(|byte| *byte == b'"') {
            buffer.extend_from_slice(chunk);
            buffer.extend(chunk.last().filter(|byte| **byte == b'"'));
        }
        buffer.push(b'"');
    } else {
        buffer.extend(formula_escape.first());
        buffer.extend_from_slice(bytes);
    }
}

/// Writes a JSON string. Also escapes U+0085, U+2028 and U+2029, which some readers treat as line terminators.
fn write_json_text(buffer: &mut Vec<u8>, text: &str) {
    struct SingleLineFormatter;

    impl serde_json::ser::Formatter for SingleLineFormatter {
        fn write_string_fragment<W: ?Sized + Write>(
            &mut self,
            writer: &mut W,
            mut fragment: &str,
        ) -> std::io::Result<()> {
            while let Some((offset, line_end)) =
                fragment.char_indices().find(|(_, c)| matches!(c, '\u{85}' | '\u{2028}' | '\u{2029}'))
            {
                write!(writer, "{}\\u{:04x}", &fragment[..offset], u32::from(line_end))?;
                fragment = &fragment[offset + line_end.len_utf8()..];
            }
            writer.write_all(fragment.as_bytes())
        }
    }

    // 0xC2 and 0xE2 are the first UTF-8 bytes of those three characters.
    if text.bytes().fold(false, |found, byte| found | matches!(byte, ..0x20 | b'"' | b'\\' | 0xc2 | 0xe2)) {
        let mut serializer = serde_json::Serializer::with_formatter(buffer, SingleLineFormatter);
        serde::Serialize::serialize(text, &mut serializer).expect("writing to a Vec cannot fail");
    } else {
        buffer.push(b'"');
        buffer.extend_from_slice(text.as_bytes());
        buffer.push(b'"');
    }
}
