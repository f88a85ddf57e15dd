//! A throwaway Redis, run from the system's binary.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::daemon::{Daemon, path_dirs};
use super::{free_port, private};

pub(super) const SERVER: &str = "save \"\"\nrepl-diskless-sync-delay 0\n";

/// A Redis server on a loopback port, killed and removed when dropped.
pub struct LocalRedis {
    pub(super) server: Option<Daemon>,
    dir: TempDir,
    args: Vec<String>,
    scheme: &'static str,
    pub(super) port: u16,
    password: Option<String>,
}

impl LocalRedis {
    /// Whether there is a Redis to start. A wrong `SEAWALL_REDIS_BIN` counts, so that starting reports it.
    pub fn is_installed() -> bool {
        find_binary().is_some()
    }

    /// Starts a server that asks for a random password, and saves only when told to. `args` are those of
    /// `redis-server`, such as `["--maxmemory", "1gb"]`.
    pub async fn start_with_password(args: &[&str]) -> Result<Self> {
        // Not among the arguments, which any user can list.
        let password = private::password()?;
        let mut redis = Self::launch("redis", &format!("{SERVER}requirepass {password}\n"), args).await?;
        redis.password = Some(password);
        Ok(redis)
    }

    pub fn url(&self) -> String {
        let login = self.password.as_ref().map_or_default(|password| format!("default:{password}@"));
        format!("{}://{login}127.0.0.1:{}", self.scheme, self.port)
    }

    /// Where `dump.rdb` is saved and loaded.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// Kills the server, which saves nothing.
    pub async fn kill(&mut self) -> Result<()> {
        let server = self.server.take();
        Ok(tokio::task::spawn_blocking(|| drop(server)).await?)
    }

    /// Starts again on the same port and directory, killing the server first if need be.
    pub async fn restart(&mut self) -> Result<()> {
        self.kill().await?;
        let binary = find_binary().context(
            "Redis is not installed: run `apt install redis-server` or `brew install redis`, \
             or set SEAWALL_REDIS_BIN to the path of redis-server",
        )?;
        let mut command = Command::new(binary);
        command.arg(self.dir().join("redis.conf")).args(&self.args).current_dir(self.dir());
        let mut server = Daemon::spawn(command, &self.dir().join("redis.log"))?;
        // The log tells whatever the password or TLS, and only once a snapshot is loaded.
        let is_ready =
            |server: &Daemon| ["Ready to accept", "+monitor"].iter().any(|sign| server.log().contains(sign));
        server.wait_until(is_ready).await?;
        self.server = Some(server);
        Ok(())
    }

    pub(super) async fn launch(scheme: &'static str, config: &str, args: &[&str]) -> Result<Self> {
        ensure!(args.first().is_none_or(|arg| arg.starts_with("--")), "Redis options begin with `--`");
        let (dir, port) = (private::folder("seawall-redis-")?, free_port()?);
        let listen = if scheme == "rediss" { "port 0\ntls-port" } else { "port" };
        let config = format!("bind 127.0.0.1\n{listen} {port}\nlogfile redis.log\n{config}");
        fs::write(dir.path().join("redis.conf"), config)?;
        let args = args.iter().map(ToString::to_string).collect();
        let mut redis = Self { server: None, dir, args, scheme, port, password: None };
        redis.restart().await?;
        Ok(redis)
    }
}

/// `SEAWALL_REDIS_BIN` names the program, or the directory that holds it.
fn find_binary() -> Option<PathBuf> {
    let inside = |dir: &Path| {
        ["redis-server", "valkey-server"].map(|name| dir.join(name)).into_iter().find(|path| path.is_file())
    };
    match std::env::var_os("SEAWALL_REDIS_BIN").and_then(|path| std::path::absolute(path).ok()) {
        Some(path) => inside(&path).or(Some(path)),
        None => path_dirs().iter().find_map(|dir| inside(dir)),
    }
}
