//! The model's three files: from a directory, the cache, or Hugging Face.

use std::{
    io::{IsTerminal, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};

use crate::MODEL;

const FILES: [&str; 3] = ["config.json", "tokenizer.json", "model.safetensors"];

pub async fn fetch_model_files(client: &reqwest::Client) -> Result<PathBuf> {
    if let Some(directory) = std::env::var_os("JOBSPINE_MODEL_DIR").map(PathBuf::from) {
        for name in FILES {
            ensure!(
                directory.join(name).is_file(),
                "JOBSPINE_MODEL_DIR is {}, which has no {name}",
                directory.display()
            );
        }
        return Ok(directory);
    }
    let directory = dirs::cache_dir().context("this user has no cache directory")?.join("jobspine").join(MODEL);
    let hub = std::env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".to_owned());
    for name in FILES.into_iter().filter(|name| !directory.join(name).is_file()) {
        let url = format!("{hub}/{MODEL}/resolve/main/{name}");
        download_file(client, &url, &directory, name).await.with_context(|| format!("downloading {url}"))?;
    }
    Ok(directory)
}

/// Downloads to a temporary file, and renames it to `name` when it is complete.
async fn download_file(client: &reqwest::Client, url: &str, directory: &Path, name: &str) -> Result<()> {
    let mut response = client.get(url).send().await?.error_for_status()?;
    std::fs::create_dir_all(directory)?;
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    let bar = ProgressBar::new(response.content_length().unwrap_or(0)).with_message(format!("downloading {name}"));
    bar.set_style(ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}")?);
    if !std::io::stderr().is_terminal() {
        eprintln!("downloading {name} to {}", directory.display());
    }
    while let Some(chunk) = response.chunk().await? {
        file.write_all(&chunk)?;
        bar.inc(chunk.len() as u64);
    }
    bar.finish_and_clear();
    Ok(file.persist(directory.join(name)).map(drop)?)
}
