//! Times the encoder on rows that are already in memory: `encode_speed ROWS.ndjson`.

use std::time::Instant;

use anyhow::{Context, Result};
use jobspine::{Record, submission::exports::Format};
use jobspine_export::encode::{Cell, Encoder};

const PAGE_ROWS: usize = 1000;

fn main() -> Result<()> {
    let text = std::fs::read_to_string(std::env::args().nth(1).context("usage: encode_speed ROWS.ndjson")?)?;
    let records: Vec<Record> = text.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    let columns: Vec<String> = records.first().context("there are no rows")?.keys().cloned().collect();
    // Numbers are passed as digit strings, as DynamoDB returns them.
    let cells: Vec<Cell> = records.iter().flat_map(Record::values).filter_map(Cell::from_json).collect();
    let rows_per_s = |format| {
        let mut seconds: Vec<f64> = (0..5).map(|_| measure_encode_seconds(format, &columns, &cells)).collect();
        seconds.sort_by(f64::total_cmp);
        (records.len() as f64 / seconds[2]).round()
    };
    let (csv, ndjson) = (rows_per_s(Format::Csv), rows_per_s(Format::Ndjson));
    println!("{}", serde_json::json!({"csv_rows_per_s": csv, "ndjson_rows_per_s": ndjson}));
    Ok(())
}

fn measure_encode_seconds(format: Format, columns: &[String], cells: &[Cell]) -> f64 {
    let started_at = Instant::now();
    for page in cells.chunks(PAGE_ROWS * columns.len()) {
        let mut encoder = Encoder::new(format, columns);
        for row in page.chunks(columns.len()) {
            encoder.write_row(row.iter().map(|cell| match cell {
                Cell::Number(digits) => Cell::Number(digits.as_ref().into()),
                other => other.clone(),
            }));
        }
        std::hint::black_box(encoder.bytes);
    }
    started_at.elapsed().as_secs_f64()
}
