//! What only the tests do with the throwaway servers: other topologies, and faults.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use redis::aio::MultiplexedConnection;
use tokio::sync::OnceCell;

use super::daemon::{Daemon, PATIENCE, POLL};
use super::postgres::{LocalPostgres, SETTINGS};
use super::redis::{LocalRedis, SERVER};

const CLUSTER_SLOTS: usize = 16_384;

/// Paths in a data directory, parents first, with the contents of those that are files.
type Image = Vec<(PathBuf, Option<Vec<u8>>)>;

/// `initdb` takes ten times as long as writing out its result, so a process runs it once.
static IMAGE: OnceCell<Image> = OnceCell::const_new();

impl LocalPostgres {
    /// Like [`start_with_password`](Self::start_with_password), but faster, and any role logs in with none.
    ///
    /// The servers that one process starts this way share a system identifier.
    pub async fn start(settings: &[(&str, &str)]) -> Result<Self> {
        let postgres = Self::prepare()?;
        for (path, contents) in IMAGE.get_or_try_init(Self::image).await? {
            match contents {
                Some(contents) => postgres.write_file(path, contents)?,
                None => postgres.create_dir(path)?,
            }
        }
        postgres.launch(&[SETTINGS, settings].concat()).await
    }

    /// Like [`start`](Self::start), but slower, and with a system identifier of its own.
    pub async fn start_unrelated(settings: &[(&str, &str)]) -> Result<Self> {
        Self::trusting().await?.launch(&[SETTINGS, settings].concat()).await
    }

    /// Starts a streaming standby of this server, with this server's settings and then `settings`.
    pub async fn standby(&self, settings: &[(&str, &str)]) -> Result<Self> {
        let standby = Self::prepare()?;
        let options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--dbname", &self.url()];
        standby.run("pg_basebackup", &options).await?;
        standby.launch(settings).await
    }

    /// Makes this standby a primary, on a new timeline.
    pub async fn promote(&self) -> Result<()> {
        self.run("pg_ctl", &["promote", "--wait", "--timeout", &PATIENCE.as_secs().to_string()]).await
    }

    /// Kills every process of the server, so that WAL which was only in its memory is lost.
    pub async fn crash(&mut self) -> Result<()> {
        let server = self.server.take().context("Postgres is not running")?;
        Ok(tokio::task::spawn_blocking(|| drop(server)).await?)
    }

    /// Signals every process of the server: `SIGSTOP` freezes it and `SIGCONT` thaws it.
    pub fn signal_all(&self, signal: Signal) -> Result<()> {
        self.server.as_ref().context("Postgres is not running")?.signal_all(signal)
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn data_dir(&self) -> &Path {
        &self.data
    }

    /// What the server has logged since it last started.
    pub fn log(&self) -> String {
        self.server.as_ref().map_or_default(Daemon::log)
    }

    async fn trusting() -> Result<Self> {
        let postgres = Self::prepare()?;
        postgres.initdb(&["--auth=trust"]).await?;
        Ok(postgres)
    }

    async fn image() -> Result<Image> {
        let source = Self::trusting().await?;
        let (mut image, mut dirs) = (Image::new(), vec![PathBuf::new()]);
        while let Some(dir) = dirs.pop() {
            for entry in fs::read_dir(source.data.join(&dir))? {
                let entry = entry?;
                let path = dir.join(entry.file_name());
                if entry.file_type()?.is_dir() {
                    dirs.push(path.clone());
                    image.push((path, None));
                } else {
                    image.push((path, Some(fs::read(entry.path())?)));
                }
            }
        }
        Ok(image)
    }
}

impl LocalRedis {
    /// Like [`start_with_password`](Self::start_with_password), with none.
    pub async fn start(args: &[&str]) -> Result<Self> {
        Self::launch("redis", SERVER, args).await
    }

    /// Starts a server that speaks only TLS, with these PEM files, and asks clients for no certificate.
    pub async fn start_tls(certificate: &Path, key: &Path, args: &[&str]) -> Result<Self> {
        let config =
            format!("{SERVER}tls-cert-file {certificate:?}\ntls-key-file {key:?}\ntls-auth-clients no\n");
        Self::launch("rediss", &config, args).await
    }

    /// Starts a Sentinel that watches this server as `name`, and calls it down after a second's silence.
    pub async fn sentinel(&self, name: &str, quorum: usize) -> Result<Self> {
        let config = format!(
            "sentinel monitor {name} 127.0.0.1 {} {quorum}\n\
             sentinel down-after-milliseconds {name} 1000\n\
             sentinel failover-timeout {name} 5000\n",
            self.port
        );
        Self::launch("redis", &config, &["--sentinel"]).await
    }

    /// Starts a Cluster of `shards` primaries, and waits until each of them says that it is up.
    pub async fn cluster(shards: usize, args: &[&str]) -> Result<Vec<Self>> {
        let mut nodes = Vec::<Self>::new();
        for shard in 0..shards {
            let node = Self::start(&[&["--cluster-enabled", "yes"], args].concat()).await?;
            let connection = &mut node.connect().await?;
            let slots: Vec<_> =
                (CLUSTER_SLOTS * shard / shards..CLUSTER_SLOTS * (shard + 1) / shards).collect();
            redis::cmd("CLUSTER").arg("ADDSLOTS").arg(slots).exec_async(connection).await?;
            redis::cmd("CLUSTER").arg("SET-CONFIG-EPOCH").arg(shard + 1).exec_async(connection).await?;
            for other in &nodes {
                redis::cmd("CLUSTER").arg(("MEET", "127.0.0.1", other.port)).exec_async(connection).await?;
            }
            nodes.push(node);
        }
        for node in &nodes {
            tokio::time::timeout(PATIENCE, node.joined_cluster())
                .await
                .context("the Cluster did not form")??;
        }
        Ok(nodes)
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// `SIGSTOP` freezes the server and `SIGCONT` thaws it.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        self.server.as_ref().context("Redis is not running")?.signal_all(signal)
    }

    async fn connect(&self) -> Result<MultiplexedConnection> {
        let patient = redis::AsyncConnectionConfig::new()
            .set_connection_timeout(Some(PATIENCE))
            .set_response_timeout(Some(PATIENCE));
        Ok(redis::Client::open(self.url())?.get_multiplexed_async_connection_with_config(&patient).await?)
    }

    async fn joined_cluster(&self) -> Result<()> {
        let mut connection = self.connect().await?;
        loop {
            let info: String = redis::cmd("CLUSTER").arg("INFO").query_async(&mut connection).await?;
            if info.contains("cluster_state:ok") && info.contains(&format!("slots_ok:{CLUSTER_SLOTS}")) {
                return Ok(());
            }
            tokio::time::sleep(POLL).await;
        }
    }
}
