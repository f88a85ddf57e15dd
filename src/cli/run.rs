//! `seawall run`.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::admin;
use crate::config::Config;
use crate::instance::Instance;

const AFTER_HELP: &str = "\
Signals:
  SIGHUP            Reads the config and the TLS certificate again. A bad file is refused, and the old one stays
  SIGTERM, SIGINT   Stops once the requests under way are answered

The dashboard, /status and /metrics are at admin.listen, by default http://127.0.0.1:9180.";

/// Run the proxy
///
/// Takes requests at once, even while Postgres or Redis is down. Until the feed is live, a response that depends
/// on a table is kept only for `max_staleness`. Run `seawall check` first to see what Postgres still needs.
#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// The config file
    #[arg(long, short, value_name = "FILE", env = "SEAWALL_CONFIG", default_value = "seawall.toml")]
    config: PathBuf,
    /// Answer everything from the origin, and report in /status and at exit what caching would have done
    #[arg(long)]
    shadow: bool,
}

pub fn run(args: Args) -> Result<()> {
    let config = Config { shadow: args.shadow, ..Config::load(&args.config)? };
    // One worker has nobody to share tasks with, and is faster without the means to.
    let mut builder =
        if config.workers == 1 { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    let runtime = builder.worker_threads(config.workers).enable_all().build()?;
    let served = runtime.block_on(async {
        let stopping = CancellationToken::new();
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let mut hangup = signal(SignalKind::hangup())?;
        let guard = stopping.clone().drop_guard();
        tokio::spawn(async move {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
            tracing::info!("stopping once the requests under way are answered");
            drop(guard);
        });
        let beside = async |instance: Arc<Instance>| {
            let reloading = instance.clone();
            tokio::spawn(async move {
                while hangup.recv().await.is_some() {
                    // A refusal is logged, and shown in /status.
                    let _ = reloading.reloader.reload(&reloading).await;
                }
            });
            admin::serve(instance).await
        };
        Instance::run(config, args.config, stopping, beside).await
    });
    runtime.shutdown_background();
    served
}
