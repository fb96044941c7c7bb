use std::{path::Path, time::Duration};

use anyhow::{Context, Result};
use dynoxide::Database;
use serde_json::{Value, json};
use tokio::net::TcpListener;

pub fn start(data_dir: &Path, tables: Vec<Value>, listener: TcpListener) -> Result<impl Future<Output = ()> + use<>> {
    let path = data_dir.join("dynamodb.sqlite");
    let database = Database::new(path.to_str().context("the data directory's path is not UTF-8")?)?;
    // This sets `synchronous = NORMAL`: a write survives the process's death, and does not wait for the disk.
    database.disable_bulk_loading()?;
    for table in tables {
        let name = table["TableName"].as_str().unwrap_or_default();
        if database.get_table_metadata(name)?.is_none() {
            database
                .create_table(serde_json::from_value(table.clone())?)
                .with_context(|| format!("creating {name}"))?;
        }
        if let Some(ttl) = table.get("TimeToLiveSpecification") {
            // This fails if TTL is already enabled.
            let _ = database.update_time_to_live(serde_json::from_value(
                json!({"TableName": name, "TimeToLiveSpecification": ttl}),
            )?);
        }
    }
    Ok(async move {
        let expiring = async {
            loop {
                tokio::time::sleep(Duration::from_secs(600)).await;
                if let Err(error) = database.sweep_ttl() {
                    tracing::warn!(%error, "could not delete expired items");
                }
            }
        };
        tokio::join!(dynoxide::server::serve_on(listener, database.clone()), expiring);
    })
}
