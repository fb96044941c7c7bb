use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use jobspine::{Registry, config::Bundle};
use jobspine_local::{Options, Stack, write_private};
use secrecy::ExposeSecret;

use crate::{client::Client, config, embedded, login::Credentials};

const CONFIG_POLL_INTERVAL: Duration = Duration::from_millis(300);

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value_t = 8080)]
    port: u16,
    #[arg(long, default_value = ".jobspine")]
    data_dir: PathBuf,
    /// [default: jobspine.toml, or without one the starter]
    #[arg(long)]
    config: Option<PathBuf>,
    /// Allow webhooks to plain HTTP URLs and private addresses, such as `jobspine listen`
    #[arg(long)]
    allow_private_webhooks: bool,
    /// Serve the stores and both APIs, and leave the queues to functions that you run yourself
    #[arg(long)]
    services_only: bool,
}

pub async fn run_dev_server(args: Args, registry: Registry) -> Result<()> {
    let bundle = config::read_config_or_starter(args.config.as_deref())?;
    let mut options = Options {
        data_dir: Some(args.data_dir.clone()),
        port: args.port,
        registry,
        services_only: args.services_only,
        ..Options::default()
    };
    options.variables.insert("JOBSPINE_ALLOW_PRIVATE_WEBHOOKS".into(), args.allow_private_webhooks.to_string());
    let name = "JOBSPINE_JOBS_PER_WORKER";
    options.variables.extend(crate::login::read_env_variable(name).map(|count| (name.to_owned(), count)));
    let embedded::EmbeddedStack { stack, client, .. } = embedded::start_stack(options, &bundle).await?;

    let (url, admin_key) = (&stack.url, client.credentials.admin_key.as_deref().unwrap_or_default());
    let env_path = write_env_file(&stack, &client.credentials)?;
    eprintln!("Jobspine is ready at {url}");
    eprintln!("  console  {url}/admin#key={admin_key}");
    eprintln!("  keys     set -a; . {}; set +a", env_path.display());
    tokio::select! {
        signal_result = wait_for_stop_signal() => signal_result?,
        watch_result = watch_config(&args, &stack, client, bundle) => watch_result?,
    }
    stack.stop().await
}

async fn wait_for_stop_signal() -> std::io::Result<()> {
    #[cfg(unix)]
    {
        let mut termination = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
        tokio::select! {
            interrupted = tokio::signal::ctrl_c() => interrupted,
            _ = termination.recv() => Ok(()),
        }
    }
    #[cfg(not(unix))]
    tokio::signal::ctrl_c().await
}

fn write_env_file(stack: &Stack, Credentials { url, key, admin_key, .. }: &Credentials) -> Result<PathBuf> {
    let (key, admin_key) = (key.clone().unwrap_or_default(), admin_key.clone().unwrap_or_default());
    let credential_variables = [("JOBSPINE_URL", url), ("JOBSPINE_KEY", &key), ("JOBSPINE_ADMIN_KEY", &admin_key)];
    let variables = credential_variables
        .into_iter()
        .chain(stack.services.variables.iter().map(|(name, value)| (name.as_str(), value)));
    let path = stack.services.data_dir().join("env");
    write_private(&path, &variables.map(|(name, value)| format!("{name}={value}\n")).collect::<String>())?;
    Ok(path)
}

async fn refresh_admin_key(stack: &Stack, client: &mut Client) -> Result<()> {
    let admin_key = Some(stack.stores.secrets.get_admin_key().await?.expose_secret().to_owned());
    if admin_key != client.credentials.admin_key {
        client.credentials.admin_key = admin_key;
        write_env_file(stack, &client.credentials)?;
    }
    Ok(())
}

/// Applies the configuration whenever it, or a file that it references, changes. An invalid one is not applied.
async fn watch_config(args: &Args, stack: &Stack, mut client: Client, mut applied: Bundle) -> Result<()> {
    let (path, mut last_error) = (args.config.clone().unwrap_or(config::DEFAULT_PATH.into()), String::new());
    loop {
        tokio::time::sleep(CONFIG_POLL_INTERVAL).await;
        refresh_admin_key(stack, &mut client).await?;
        let has_content =
            |path: PathBuf, text: &String| std::fs::read_to_string(path).is_ok_and(|content| content == *text);
        let is_unchanged = has_content(path.clone(), &applied.toml)
            && applied.files.iter().all(|(name, text)| has_content(path.with_file_name(name), text));
        // An editor may briefly remove or truncate the file while saving it.
        if is_unchanged || path.metadata().map_or(true, |file| file.len() == 0) {
            continue;
        }
        let apply = async {
            let bundle = config::read_config(&path)?;
            config::push_config(&client, &bundle, config::PushMode::Apply).await.map(|_| bundle)
        };
        match apply.await {
            Ok(bundle) => {
                eprintln!("applied {}", path.display());
                (applied, last_error) = (bundle, String::new());
            }
            Err(error) if format!("{error:#}") == last_error => {}
            Err(error) => {
                last_error = format!("{error:#}");
                eprintln!("{last_error}\nThe last good configuration remains active.");
            }
        }
    }
}
