//! Concatenates an export's parts into a temporary file, which is renamed only if it matches the signed manifest.

use std::{
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use jobspine::{
    model::{Digest, JobId},
    submission::exports::{Format, Header, Manifest},
};
use jobspine_export::encode::Encoder;
use serde_json::json;
use sha2::{Digest as _, Sha256};

use crate::{
    client::Client,
    output::{self, Output},
};

const MAX_CONCURRENT_DOWNLOADS: usize = 8;

pub async fn download_export(
    client: &Client,
    api_prefix: &str,
    job_id: &JobId,
    path: Option<PathBuf>,
    out: Output,
) -> Result<()> {
    let format_write_error = |path: &Path| {
        format!("cannot write to {}; `jobspine exports download {job_id} -o FILE` tries again", path.display())
    };
    let output_directory = path.as_deref().and_then(Path::parent).unwrap_or(Path::new("."));
    let file = tempfile::Builder::new().prefix(".jobspine-").suffix(".partial").tempfile_in(output_directory);
    let mut file = file.with_context(|| format_write_error(output_directory))?;
    let download_future = async {
        let manifest = fetch_verified_manifest(client, api_prefix, job_id).await?;
        concatenate_parts(client, api_prefix, &manifest, &mut file).await.map(|()| manifest)
    };
    let manifest = tokio::select! {
        biased;
        _ = tokio::signal::ctrl_c() => anyhow::bail!("interrupted; nothing was written"),
        result = download_future => result?,
    };
    let path = path.unwrap_or_else(|| {
        format!("{job_id}.{}", if manifest.format == Format::Csv { "csv" } else { "ndjson" }).into()
    });
    file.persist(&path).with_context(|| format_write_error(&path))?;
    out.print_fields(&json!({"job_id": job_id, "file": path, "rows": manifest.rows, "parts": manifest.parts, "parts_sha256": manifest.sha256}))
}

async fn fetch_verified_manifest(client: &Client, api_prefix: &str, job_id: &JobId) -> Result<Manifest> {
    let _spinner = output::start_spinner(format!("waiting for {job_id}"));
    let claims = client.verify_job_envelope(&client.wait_for_job(api_prefix, job_id).await?).await?;
    serde_json::from_str(claims.result.get()).ok().with_context(|| format!("{job_id} is not an export"))
}

async fn concatenate_parts(
    client: &Client,
    api_prefix: &str,
    manifest: &Manifest,
    file: &mut impl Write,
) -> Result<()> {
    let fetch_part = |part_number: u32| async move {
        let part =
            client.download_bytes(&format!("{api_prefix}/exports/{}/parts/{part_number}", manifest.run_id)).await;
        anyhow::Ok((part_number, part.with_context(|| format!("downloading part {part_number}"))?))
    };
    let mut parts = stream::iter(0..manifest.parts).map(fetch_part).buffered(MAX_CONCURRENT_DOWNLOADS);
    let repeated_header =
        if manifest.header == Header::Every { Encoder::header(manifest.format, &manifest.columns) } else { Vec::new() };
    let (bar, mut hasher) = (output::create_progress_bar(manifest.bytes, "{bytes}/{total_bytes}")?, Sha256::new());
    while let Some((part_number, part)) = parts.try_next().await? {
        hasher.update(&part);
        file.write_all(part.strip_prefix(&repeated_header[..]).filter(|_| part_number > 0).unwrap_or(&part))?;
        bar.inc(part.len() as u64);
    }
    bar.finish_and_clear();
    ensure!(
        Digest::finish(hasher) == manifest.sha256,
        "the parts do not match the signed manifest; nothing was written"
    );
    Ok(())
}
