//! Resolves the stack URL and the keys that commands use.

use std::{
    collections::HashMap,
    fs::File,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use jobspine::{
    platform::{Clients, https_client},
    store::StackSecret,
};
use jobspine_local::write_private;
use serde::Deserialize;

use crate::client::ApiError;

#[derive(clap::Args)]
pub struct Args {
    /// The name given to `sam deploy`
    #[arg(long)]
    stack: String,
    #[arg(long, env = "AWS_REGION")]
    region: Option<String>,
    #[arg(long, env = "AWS_PROFILE")]
    profile: Option<String>,
    /// For a stack behind a domain of your own
    #[arg(long)]
    url: Option<String>,
}

#[derive(Clone)]
pub struct Credentials {
    pub url: String,
    pub key: Option<String>,
    pub admin_key: Option<String>,
    pub adapter_secret: Option<String>,
    /// Describes the stack, if it was selected only by the saved login.
    pub implicit_stack: Option<String>,
}

fn get_login_path() -> Result<PathBuf> {
    Ok(dirs::config_dir().context("this user has no configuration directory")?.join("jobspine").join("login"))
}

pub fn read_variables(path: &Path) -> HashMap<String, String> {
    let text = std::fs::read_to_string(path).unwrap_or_default();
    text.lines()
        .filter_map(|line| line.split_once('='))
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .collect()
}

pub fn read_env_variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

pub fn has_dev_directory() -> bool {
    Path::new(".jobspine/env").exists()
}

impl Credentials {
    pub fn from_environment() -> Result<Self> {
        let is_dev_running = File::open(".jobspine/lock").is_ok_and(|lock| lock.try_lock_shared().is_err());
        let dev = is_dev_running.then(|| read_variables(Path::new(".jobspine/env")));
        let requested_url = read_env_variable("JOBSPINE_URL").map(|url| url.trim_end_matches('/').to_owned());
        // A stored key is only ever sent to the URL that it was stored with.
        let mut files = dev.into_iter().chain(get_login_path().ok().map(|path| read_variables(&path)));
        let stored = files
            .find(|file| requested_url.is_none() || file.get("JOBSPINE_URL") == requested_url.as_ref())
            .unwrap_or_default();
        let get_setting = |name: &str| read_env_variable(name).or_else(|| stored.get(name).cloned());
        let hint = "there is no stack to connect to: start `jobspine dev`, run `jobspine login --stack NAME`, or set JOBSPINE_URL";
        let url = requested_url.or_else(|| get_setting("JOBSPINE_URL")).ok_or(ApiError::NoCredentials(hint))?;
        let is_ambiguous = has_dev_directory() && get_login_path().is_ok_and(|path| path.exists());
        if is_ambiguous && read_env_variable("JOBSPINE_URL").is_none() {
            eprintln!("using {url}, {}", if is_dev_running { "the running `jobspine dev`" } else { "the saved login" });
        }
        let is_implicit = !is_dev_running && read_env_variable("JOBSPINE_URL").is_none();
        let stack_name = stored.get("JOBSPINE_STACK").map_or_default(|name| format!(" `{name}`"));
        Ok(Self {
            implicit_stack: is_implicit.then(|| format!("the deployed stack{stack_name} at {url}")),
            url,
            key: get_setting("JOBSPINE_KEY"),
            admin_key: get_setting("JOBSPINE_ADMIN_KEY"),
            adapter_secret: get_setting("JOBSPINE_ADAPTER_SECRET"),
        })
    }
}

fn save_login(stack: Option<&String>, url: &str, admin_key: &str) -> Result<PathBuf> {
    let path = get_login_path()?;
    path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
    let stack_line = stack.map_or_default(|name| format!("JOBSPINE_STACK={name}\n"));
    write_private(&path, &format!("{stack_line}JOBSPINE_URL={url}\nJOBSPINE_ADMIN_KEY={admin_key}\n"))?;
    Ok(path)
}

/// Updates the saved login after a key rotation, if it is for `url`.
pub fn replace_admin_key(url: &str, admin_key: &str) -> Result<()> {
    let login = read_variables(&get_login_path()?);
    if login.get("JOBSPINE_URL").is_some_and(|saved| saved == url) {
        save_login(login.get("JOBSPINE_STACK"), url, admin_key)?;
    }
    Ok(())
}

pub async fn log_in(args: Args) -> Result<()> {
    #[derive(Deserialize)]
    struct Login {
        url: String,
        key: String,
    }
    let loader = aws_config::defaults(aws_config::BehaviorVersion::latest()).http_client(https_client());
    let loader = args.region.into_iter().fold(loader, |loader, region| loader.region(aws_config::Region::new(region)));
    let config = args.profile.into_iter().fold(loader, aws_config::ConfigLoader::profile_name).load().await;
    let region = config.region().context("no AWS region is set; pass --region")?.clone();
    let id = StackSecret::Admin.to_id(&format!("jobspine/{}/", args.stack));
    let secret = Clients::new(config.into()).secrets.get_secret_value().secret_id(&id).send().await;
    let secret = secret.with_context(|| {
        format!("cannot read {id} in {region}; check the stack's name, the region and your AWS credentials")
    })?;
    let login = secret.secret_string().and_then(|json| serde_json::from_str::<Login>(json).ok());
    let login = login.with_context(|| format!("{id} is not JSON with a `url` and a `key`"))?;
    let url = args.url.unwrap_or(login.url);
    let path = save_login(Some(&args.stack), url.trim_end_matches('/'), &login.key)?;
    eprintln!(
        "Signed in to {url}. The admin key is in {}.\nNext: `jobspine apply`, then `jobspine doctor`.",
        path.display()
    );
    Ok(())
}
