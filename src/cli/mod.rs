//! The command line. Each subcommand is a module with an `Args` and a `run`, and builds the runtime it needs.

mod check;
mod demo;
mod explain;
mod init;
mod load;
mod pause;
mod purge;
mod remote;
mod remove;
mod run;

use std::io::{IsTerminal, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser, Subcommand, ValueEnum};
use tracing_subscriber::EnvFilter;

const CONFIG_FILE: &str = "seawall.toml";

const GETTING_STARTED: &str = "\
Getting started:
  seawall demo                          Try it on a throwaway database and a sample API
  seawall init                          Write a config from your database's schema
  seawall check --config seawall.toml   See what Postgres still needs, changing nothing
  seawall run --config seawall.toml     Serve

`seawall help COMMAND` explains each command. Logs go to stderr; RUST_LOG=seawall=debug shows more.";

/// An HTTP caching proxy that follows the Postgres WAL
///
/// Put seawall in front of an API and tell it which rows each route reads. It serves responses from
/// memory and drops each one as soon as its rows change, whoever changed them.
#[derive(Parser)]
#[command(name = "seawall", version, after_help = GETTING_STARTED)]
struct Cli {
    /// How log lines are written
    #[arg(long, global = true, value_name = "FORMAT", env = "SEAWALL_LOG_FORMAT")]
    #[arg(default_value = "text", display_order = 100)]
    log_format: LogFormat,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Write a first config from the database's schema, and an OpenAPI file if there is one
    Init(init::Args),
    /// Try a config against Postgres, Redis and the origin, changing nothing
    Check(check::Args),
    Run(run::Args),
    /// Say which route a URL matches, its key and tags, and why it is or is not cached
    Explain(explain::Args),
    /// Drop entries from every instance and from Redis
    Purge(purge::Args),
    Pause(pause::Args),
    Remove(remove::Args),
    Demo(demo::Args),
    Load(Box<load::Args>),
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  source <(seawall completions bash)")]
    Completions {
        shell: clap_complete::Shell,
    },
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

pub fn main() -> ExitCode {
    match run(Cli::parse()) {
        Ok(code) => code,
        Err(error) => {
            eprintln!("error: {}", describe(&error));
            ExitCode::FAILURE
        }
    }
}

fn run(cli: Cli) -> Result<ExitCode> {
    start_logging(cli.log_format)?;
    match cli.command {
        Command::Init(args) => init::run(args),
        Command::Check(args) => check::run(&args),
        Command::Run(args) => run::run(args),
        Command::Explain(args) => explain::run(args),
        Command::Purge(args) => purge::run(args),
        Command::Pause(args) => return pause::run(&args),
        Command::Remove(args) => remove::run(&args),
        Command::Demo(args) => demo::run(args),
        Command::Load(args) => load::run(&args),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "seawall", &mut script);
            Ok(std::io::stdout().write_all(&script)?)
        }
    }
    .map(|()| ExitCode::SUCCESS)
}

fn start_logging(format: LogFormat) -> Result<()> {
    let filter = std::env::var("RUST_LOG").ok().filter(|filter| !filter.trim().is_empty());
    let filter = EnvFilter::try_new(filter.as_deref().unwrap_or("warn,seawall=info"))
        .context("RUST_LOG is not a log filter such as `debug` or `warn,seawall=debug`")?;
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    match format {
        LogFormat::Text => logs.with_ansi(std::io::stderr().is_terminal()).with_target(false).init(),
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
    Ok(())
}

/// An error and its causes. Some libraries repeat a cause in their own message; it is shown once.
fn describe(error: &anyhow::Error) -> String {
    error.chain().skip(1).map(ToString::to_string).fold(error.to_string(), |text, cause| {
        if text.contains(&cause) { text } else { format!("{text}\n  caused by: {cause}") }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_arguments_are_consistent() {
        Cli::command().debug_assert();
    }

    #[test]
    fn each_cause_is_shown_once() {
        let error = anyhow::anyhow!("refused").context("connecting: refused").context("cannot start");
        assert_eq!(describe(&error), "cannot start\n  caused by: connecting: refused");
    }
}
