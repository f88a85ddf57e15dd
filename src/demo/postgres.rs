//! A throwaway Postgres, run from the system's binaries.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{User, geteuid};
use tempfile::TempDir;

use super::daemon::{Daemon, path_dirs};
use super::{free_port, private};

pub(super) const SETTINGS: &[(&str, &str)] = &[
    ("listen_addresses", "127.0.0.1"),
    ("unix_socket_directories", ""),
    ("wal_level", "logical"),
    ("max_wal_senders", "20"),
    ("max_replication_slots", "20"),
    ("fsync", "off"),
    ("full_page_writes", "off"),
    ("shared_buffers", "32MB"),
    // Segments then live in the data directory, so a kill leaves nothing in /dev/shm.
    ("dynamic_shared_memory_type", "mmap"),
];

/// A Postgres server on a loopback port, killed and removed when dropped.
pub struct LocalPostgres {
    pub(super) server: Option<Daemon>,
    dir: TempDir,
    pub(super) data: PathBuf,
    bin: PathBuf,
    /// Who runs the server when we are root, which Postgres refuses to be.
    user: Option<User>,
    pub(super) port: u16,
    password: Option<String>,
}

impl LocalPostgres {
    /// Starts an empty server that is ready for logical replication. `settings` go in `postgresql.conf`.
    ///
    /// It asks for a random password: a superuser can run programs, and any user of this machine can connect.
    pub async fn start_with_password(settings: &[(&str, &str)]) -> Result<Self> {
        let (mut postgres, password) = (Self::prepare()?, private::password()?);
        let file = postgres.dir.path().join("password");
        postgres.write_file(&file, &password)?;
        postgres.password = Some(password);
        postgres.initdb(&["--auth=scram-sha-256", &format!("--pwfile={}", file.display())]).await?;
        postgres.launch(&[SETTINGS, settings].concat()).await
    }

    /// Connects as the superuser.
    pub fn url(&self) -> String {
        let password = self.password.as_ref().map_or_default(|password| format!(":{password}"));
        format!("postgres://postgres{password}@127.0.0.1:{}/postgres", self.port)
    }

    /// The path of a program that came with this server, such as `psql`.
    pub fn program(&self, name: &str) -> PathBuf {
        self.bin.join(name)
    }

    /// Writes a file in the data directory, such as `pg_hba.conf` or a TLS key, as the server's own.
    pub fn write_file(&self, name: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> Result<()> {
        let path = self.data.join(name);
        let mut file = fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(&path)?;
        file.write_all(contents.as_ref())?;
        self.hand_over(&path)
    }

    /// Adds to `postgresql.conf`, for the next restart or reload.
    pub fn configure(&self, settings: &[(&str, &str)]) -> Result<()> {
        let mut file = fs::File::options().append(true).open(self.data.join("postgresql.conf"))?;
        for (name, value) in settings {
            writeln!(file, "{name} = '{}'", value.replace('\\', r"\\").replace('\'', "''"))?;
        }
        Ok(())
    }

    /// Shuts down cleanly, without waiting for clients.
    pub async fn stop(&mut self) -> Result<()> {
        let Some(mut server) = self.server.take() else { return Ok(()) };
        server.signal_all(Signal::SIGCONT)?;
        kill(server.pid(), Signal::SIGINT)?;
        server.exited().await
    }

    /// Starts again on the same port and data, stopping first if need be.
    pub async fn restart(&mut self) -> Result<()> {
        self.stop().await?;
        let mut command = self.command("postgres");
        command.args(["-p", &self.port.to_string()]);
        let mut server = Daemon::spawn(command, &self.dir.path().join("postgres.log"))?;
        // As pg_ctl does, since it works whatever the authentication. After a crash the file is the old one.
        let is_ready = |server: &Daemon| {
            self.pid_file(0) == Some(server.pid().to_string()) && self.pid_file(7).as_deref() == Some("ready")
        };
        server.wait_until(is_ready).await?;
        self.server = Some(server);
        Ok(())
    }

    pub(super) fn prepare() -> Result<Self> {
        let bin = find_binaries()?;
        // Not `postgres`, who may own real databases.
        let user = match geteuid().is_root() {
            true => Some(User::from_name("nobody")?.context("there is no user `nobody` to run Postgres as")?),
            false => None,
        };
        let dir = private::folder("seawall-postgres-")?;
        let data = dir.path().join("data");
        let postgres = Self { server: None, dir, data, bin, user, port: free_port()?, password: None };
        postgres.hand_over(postgres.dir.path())?;
        postgres.create_dir(Path::new(""))?;
        Ok(postgres)
    }

    pub(super) async fn initdb(&self, authentication: &[&str]) -> Result<()> {
        let options = ["--username=postgres", "--encoding=UTF8", "--locale=C", "--no-sync"];
        self.run("initdb", &[&options, authentication].concat()).await
    }

    pub(super) async fn launch(mut self, settings: &[(&str, &str)]) -> Result<Self> {
        if let Some((_, port)) = settings.iter().find(|(name, _)| *name == "port") {
            self.port = port.parse().context("the setting `port` is not a port")?;
        }
        self.configure(settings)?;
        self.restart().await?;
        Ok(self)
    }

    pub(super) fn create_dir(&self, name: &Path) -> Result<()> {
        let path = self.data.join(name);
        fs::DirBuilder::new().mode(0o700).create(&path)?;
        self.hand_over(&path)
    }

    fn hand_over(&self, path: &Path) -> Result<()> {
        let Some(user) = &self.user else { return Ok(()) };
        Ok(chown(path, Some(user.uid.as_raw()), Some(user.gid.as_raw()))?)
    }

    fn pid_file(&self, line: usize) -> Option<String> {
        let file = fs::read_to_string(self.data.join("postmaster.pid")).ok()?;
        Some(file.lines().nth(line)?.trim().to_owned())
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(self.program(program));
        // The caller's PGPORT, PGSSLMODE and the like are meant for some other server.
        for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"PG")) {
            command.env_remove(name);
        }
        command.arg("-D").arg(&self.data).current_dir("/").env("LC_ALL", "C");
        if let Some(user) = &self.user {
            command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
        }
        command
    }

    pub(super) async fn run(&self, program: &str, args: &[&str]) -> Result<()> {
        let who = if self.user.is_some() { " as `nobody`, who needs access to it and TMPDIR" } else { "" };
        let failed = || format!("cannot run {}{who}", self.program(program).display());
        let mut command = tokio::process::Command::from(self.command(program));
        let output = command.args(args).kill_on_drop(true).output().await.with_context(failed)?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{}:\n{}", failed(), stderr.trim_end());
        Ok(())
    }
}

impl Drop for LocalPostgres {
    fn drop(&mut self) {
        self.server = None;
        // A killed server leaves its System V segment behind, and a machine has only so many.
        if let Some(id) = self.pid_file(6).as_deref().and_then(|line| line.split_whitespace().nth(1)) {
            let _ = Command::new("ipcrm").args(["-m", id]).output();
        }
    }
}

/// The newest of Debian's and Homebrew's versioned directories, which are not on `PATH`, or else `PATH`.
fn find_binaries() -> Result<PathBuf> {
    let has_server = |dir: &PathBuf| dir.join("initdb").is_file() && dir.join("postgres").is_file();
    if let Some(dir) = std::env::var_os("SEAWALL_PG_BIN").filter(|dir| !dir.is_empty()) {
        let dir = std::path::absolute(dir)?;
        ensure!(has_server(&dir), "SEAWALL_PG_BIN is {}, which lacks initdb or postgres", dir.display());
        return Ok(dir);
    }
    let versioned = ["/usr/lib/postgresql", "/opt/homebrew/opt", "/usr/local/opt"]
        .into_iter()
        .flat_map(|parent| fs::read_dir(parent).into_iter().flatten().flatten())
        .filter_map(|entry| {
            let version: u32 = entry.file_name().to_str()?.trim_start_matches("postgresql@").parse().ok()?;
            Some((version, entry.path().join("bin")))
        });
    let newest = versioned.filter(|(_, dir)| has_server(dir)).max().map(|(_, dir)| dir);
    newest.or_else(|| path_dirs().into_iter().find(has_server)).context(
        "the Postgres server is not installed: run `apt install postgresql` or `brew install postgresql@17`, \
         or set SEAWALL_PG_BIN to the directory that holds initdb",
    )
}
