//! Reading the config again while serving. The change is whole or not at all.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::future::join_all;
use parking_lot::Mutex;
use serde::Serialize;

use crate::config::{Config, Limits, Postgres, Redis};
use crate::instance::{self, Instance};
use crate::origin;
use crate::proxy::Proxy;
use crate::server::{self, Certificate};

/// How long Postgres has to say what the SQL routes read. After that they are described in the background.
const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Reloader {
    file: PathBuf,
    certificate: Certificate,
    turn: tokio::sync::Mutex<()>,
    status: Mutex<ReloadStatus>,
}

#[derive(Clone, Default, Serialize)]
pub struct ReloadStatus {
    pub succeeded: u64,
    /// Why the last reload was refused, if it was.
    pub refusal: Option<String>,
}

impl Reloader {
    pub fn new(file: PathBuf, certificate: Certificate) -> Self {
        Self { file, certificate, turn: Default::default(), status: Mutex::default() }
    }

    pub fn status(&self) -> ReloadStatus {
        self.status.lock().clone()
    }

    /// Requests under way finish on the proxy that they began with.
    pub async fn reload(&self, instance: &Instance) -> Result<(), String> {
        let _turn = self.turn.lock().await;
        let outcome = self.replace_proxy(instance).await.map_err(|error| format!("{error:#}"));
        match &outcome {
            Ok(()) => tracing::info!("reloaded {}", self.file.display()),
            Err(why) => tracing::error!("the config in use stays, since the new one is refused: {why}"),
        }
        let mut status = self.status.lock();
        status.succeeded += u64::from(outcome.is_ok());
        status.refusal = outcome.clone().err();
        outcome
    }

    async fn replace_proxy(&self, instance: &Instance) -> Result<()> {
        let (file, old) = (self.file.clone(), instance.proxy.load_full());
        // Files are read off the threads that serve.
        let read = move || {
            let config = Config { shadow: old.config.shadow, ..Config::load(&file)? };
            let fixed = needing_restart(&old.config, &config);
            ensure!(fixed.is_empty(), "a change to {} needs a restart", fixed.join(", "));
            let origin = instance::origin(&config, &old.core)?;
            let tls = server::Options::from(&config).tls.as_ref().map(server::acceptor).transpose()?;
            Ok((config, origin, tls))
        };
        let (mut config, origin, tls) = tokio::task::spawn_blocking(read).await??;

        // A SQL route is the same as before, and keeps its entries, only once it has its tables again.
        if let Some(sql) = &instance.core.sql {
            let completions = config.routes.iter_mut().map(async |route| {
                if let Some(completed) = sql.complete(route).await {
                    *route = completed;
                }
            });
            let _ = tokio::time::timeout(DESCRIBE_TIMEOUT, join_all(completions)).await;
        }
        Proxy::replace(&instance.proxy, config, origin, |_| true);
        self.certificate.store(tls.map(Arc::new));
        Ok(())
    }
}

/// The settings that differ, among those that are built into listeners, connections and queues at the start.
fn needing_restart(old: &Config, new: &Config) -> Vec<&'static str> {
    let mut changed = vec![];
    macro_rules! fixed {
        ($old:expr, $new:expr, $prefix:literal: $($field:ident),+) => {
            $(changed.extend(($old.$field != $new.$field).then_some(concat!($prefix, stringify!($field))));)+
        };
        // A whole section. The pattern stops compiling when the section gains a setting that is not listed.
        ($old:expr, $new:expr, $name:literal, $section:ident { $($field:ident),+ }) => {
            match ($old, $new) {
                (Some($section { $($field),+ }), Some(new)) => {
                    $(changed.extend((*$field != new.$field).then_some(concat!($name, ".", stringify!($field))));)+
                }
                (None, None) => {}
                _ => changed.push(concat!("[", $name, "]")),
            }
        };
    }
    fixed!(old, new, "": listen, workers, name);
    fixed!(old.admin, new.admin, "admin.": listen);
    fixed!(old.cache, new.cache, "cache.": memory, second_delete);
    let admission = |config: &Config| origin::Limits::from(config);
    fixed!(admission(old), admission(new), "origin.": max_concurrency, max_passthrough, max_queue, queue_timeout);
    fixed!(
        Some(&old.limits),
        Some(&new.limits),
        "limits",
        Limits {
            max_header_bytes,
            max_url_bytes,
            max_connections,
            idle_timeout,
            header_timeout,
            drain_timeout
        }
    );
    fixed!(
        &old.postgres,
        &new.postgres,
        "postgres",
        Postgres { url, replicas, ignore_standbys, sql_connections, max_retained_wal }
    );
    fixed!(
        &old.redis,
        &new.redis,
        "redis",
        Redis { url, cluster, sentinels, master, ca_file, timeout, max_body, memory }
    );
    changed.extend((old.tls.is_some() != new.tls.is_some()).then_some("[tls]"));
    changed
}
