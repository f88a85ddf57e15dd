//! `seawall pause`.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{ExitCode, ExitStatus};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::signal::unix::{SignalKind, signal};

use crate::config::Config;
use crate::feed::{Pause, Settings};

/// Run a migration, restore or upgrade with seawall's publication and slot out of its way
///
/// Instances go on serving, with entries that last max_staleness, and start afresh when the command has ended. It
/// exits as the command does. The role in postgres.url must own the publication.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  seawall pause -- python manage.py migrate\n  seawall pause -- pg_restore --clean -d shop shop.dump"
)]
pub struct Args {
    /// The config that seawall runs with
    #[arg(long, short, value_name = "FILE", env = "SEAWALL_CONFIG", default_value = "seawall.toml")]
    config: PathBuf,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let config = Config::load(&args.config)?;
    let postgres =
        config.postgres.as_ref().context("the config has no [postgres], so there is nothing to pause")?;
    let settings = Settings::new(&config, postgres)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut pause =
            Pause::announce(&settings).await.context("cannot pause, so the command was not run")?;
        let outcome = match pause.clear().await {
            Ok(()) => tokio::select! {
                status = run_command(&args.command) => status,
                never = pause.hold() => never,
            },
            Err(problem) => Err(problem).context("cannot pause, so the command was not run"),
        };
        if let Err(problem) = pause.end().await {
            tracing::warn!("the publication is left for the instances to restore: {problem}");
        }
        let code =
            outcome.map(|status| status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)))?;
        Ok(ExitCode::from(code as u8))
    })
}

/// The pause must outlast the command, so a signal goes to the command. The terminal itself sends it Ctrl-C.
async fn run_command(command: &[OsString]) -> Result<ExitStatus> {
    let (_interrupts, mut terminations) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut child = (tokio::process::Command::new(&command[0]).args(&command[1..]).spawn())
        .with_context(|| format!("cannot run {}", command[0].display()))?;
    let pid = Pid::from_raw(child.id().context("the command has no process")? as i32);
    loop {
        tokio::select! {
            status = child.wait() => return Ok(status?),
            _ = terminations.recv() => kill(pid, Signal::SIGTERM)?,
        }
    }
}
