//! `seawall load`.

mod plan;

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use http::Method;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use self::plan::plan;
use crate::load::{self, Pace};

const EXAMPLES: &str = "\
Examples:
  seawall load hot-key
  seawall load zipf --rate 2000 --html report.html
  seawall load zipf --url 'http://localhost:8080/items/{key}' --keys 50000 --origin localhost:3000
  seawall load replay paths.txt --url localhost:8080 --json";

/// Load test any URL
///
/// Against `seawall demo` it needs no options: it loads the shop's API directly and then through seawall,
/// writes as it goes, and compares speed, load on the API and stale answers. Anything else is only read,
/// unless you ask for writes. Load only what is yours to load.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    scenario: Scenario,
    /// For replay: a file with one path or URL a line
    #[arg(required_if_eq("scenario", "replay"))]
    file: Option<PathBuf>,
    /// What to load. {key} in its path or query stands for the key
    #[arg(long, default_value = "http://127.0.0.1:8080")]
    url: String,
    /// The server behind it, to load first for comparison [default: the demo's API]
    #[arg(long, value_name = "URL")]
    origin: Option<String>,
    /// Load only --url
    #[arg(long)]
    no_compare: bool,
    /// How long to load each server, up to 24h [default: 10s; for a replay, until it ends or 10m]
    #[arg(short, long, value_name = "TIME", value_parser = bounded_time)]
    duration: Option<Duration>,
    /// How many connections to read on
    #[arg(short, long, value_name = "N", default_value_t = 64, value_parser = value_parser!(u32).range(1..=20_000))]
    connections: u32,
    /// Requests a second, on a fixed schedule, so that latency shows stalls [default: flat out]
    #[arg(short, long, value_name = "N", value_parser = value_parser!(u32).range(1..=10_000_000))]
    rate: Option<u32>,
    /// Keys run from 1 to this [default: 20000 for zipf, 2000 for mass-expiry]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=10_000_000))]
    keys: Option<u32>,
    /// For zipf: how uneven the keys' popularity is. 0 is uniform
    #[arg(long, value_name = "S", default_value_t = 1.0)]
    skew: f64,
    /// For replay: start again at the end of the file
    #[arg(long)]
    repeat: bool,
    /// A header for every request, as 'Name: value'. May be repeated
    #[arg(short = 'H', long)]
    header: Vec<String>,
    /// How long one request may take
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = bounded_time)]
    timeout: Duration,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Also write the report, with plots, as a web page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    writing: Writing,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Writes and staleness")]
struct Writing {
    /// A share of the requests (1%) or a rate beside them (100/s) [default: 0; on the demo, by scenario]
    #[arg(long, value_name = "PACE")]
    writes: Option<Pace>,
    /// Where to write [default: --url; on the demo, its API, so that only the WAL tells seawall]
    #[arg(long, value_name = "URL")]
    write_url: Option<String>,
    /// The method of a write
    #[arg(long, value_name = "METHOD", default_value = "PUT")]
    write_method: Method,
    /// The body of a write, in which {key} stands for the key
    #[arg(long, value_name = "JSON", default_value = "{}")]
    write_body: String,
    /// Write with this statement instead. $1 is the key; to find stale answers, return the new version
    #[arg(long, value_name = "SQL", requires_all = ["database_url", "writes"], conflicts_with = "write_url")]
    write_sql: Option<String>,
    /// The database for --write-sql
    #[arg(long, value_name = "URL", env = "DATABASE_URL", hide_env_values = true)]
    database_url: Option<String>,
    /// Send PURGE to --url after each write, as an application behind Varnish would
    #[arg(long)]
    purge: bool,
    /// A whole number in each JSON answer that every write raises, such as data.version
    #[arg(long, value_name = "FIELD", default_value = "version")]
    version_field: String,
    /// An answer is stale if it misses a write made this long before its request
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = humantime::parse_duration)]
    max_staleness: Duration,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
enum Scenario {
    /// Everyone asks for key 1, which keeps expiring and being written
    HotKey,
    /// Random keys that do not exist
    MissingKeys,
    /// Keys that are cached together, and so expire together
    MassExpiry,
    /// A few popular keys and a long tail, with a share of writes
    Zipf,
    /// The paths in a file, in order
    Replay,
}

pub fn run(args: &Args) -> Result<()> {
    allow_descriptors(args.connections)?;
    if let Some(path) = &args.html {
        // Fails now rather than after the test, and keeps an earlier report until there is a new one.
        let file = fs::File::options().create(true).append(true).open(path);
        file.with_context(|| format!("cannot write {}", path.display()))?;
    }
    let report = tokio::runtime::Runtime::new()?.block_on(async {
        let (plan, stop) = (plan(args).await?, CancellationToken::new());
        for kind in [SignalKind::interrupt(), SignalKind::terminate()] {
            let (mut signal, stop) = (signal(kind)?, stop.clone());
            tokio::spawn(async move { signal.recv().await.map(|()| stop.cancel()) });
        }
        load::run(plan, stop).await
    })?;
    let text = if args.json { serde_json::to_string_pretty(&report)? + "\n" } else { report.to_string() };
    std::io::stdout().write_all(text.as_bytes())?;
    if let Some(path) = &args.html {
        fs::write(path, report.html()).with_context(|| format!("cannot write {}", path.display()))?;
    }
    ensure!(report.runs.iter().all(|run| run.reads + run.writes > 0), "no request was answered");
    Ok(())
}

fn bounded_time(text: &str) -> Result<Duration> {
    let time = humantime::parse_duration(text)?;
    ensure!(!time.is_zero() && time <= Duration::from_secs(24 * 3600), "it must be above 0 and at most 24h");
    Ok(time)
}

/// A connection for reads may have one for writes and one for purges beside it.
fn allow_descriptors(connections: u32) -> Result<()> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let connections = u64::from(connections);
    ensure!(
        connections + 32 <= hard,
        "{connections} connections need more than the {hard} files that `ulimit -Hn` allows"
    );
    Ok(setrlimit(Resource::RLIMIT_NOFILE, (3 * connections + 64).clamp(soft, hard), hard)?)
}
