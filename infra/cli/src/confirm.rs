//! Asks before a command changes a deployed stack that the user did not name.

use std::io::IsTerminal;

use anyhow::{Result, ensure};

use crate::{Command, endpoints, exports, jobs, login::Credentials, secrets, tenants};

/// Fails unless the user confirms `question` on the terminal.
pub fn require_confirmation(question: &str) -> Result<()> {
    eprint!("{question} [y/N] ");
    let reply = std::io::stdin().lines().next().transpose()?.unwrap_or_default();
    ensure!(matches!(reply.trim().to_lowercase().as_str(), "y" | "yes"), "cancelled; nothing was changed");
    Ok(())
}

/// In a directory whose `jobspine dev` is stopped, a command that was meant for it would reach the saved login's stack.
pub fn confirm_if_dev_is_stopped(command: &Command) -> Result<()> {
    if changes_stack(command)
        && crate::login::has_dev_directory()
        && std::io::stdin().is_terminal()
        && let Some(stack) = Credentials::from_environment()?.implicit_stack
    {
        return require_confirmation(&format!("`jobspine dev` is not running. Change {stack}?"));
    }
    Ok(())
}

/// `apply` is excluded, because it shows its changes and asks by itself.
fn changes_stack(command: &Command) -> bool {
    match command {
        Command::Jobs(jobs::Command::Stop(selection) | jobs::Command::Rerun { selection, .. }) => !selection.dry_run,
        Command::Secrets(command) => !matches!(command, secrets::Command::SigningKeys),
        Command::Keys(command) => !matches!(command, tenants::KeysCommand::List),
        Command::Tenants(tenants::TenantsCommand::Set { .. })
        | Command::Endpoints(endpoints::Command::Delete { .. } | endpoints::Command::Disable { .. })
        | Command::Backfills(exports::BackfillsCommand::Run(_))
        | Command::Events(_) => true,
        _ => false,
    }
}
