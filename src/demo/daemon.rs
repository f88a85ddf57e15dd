//! A server process that does not outlive its owner.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// Long enough for crash recovery on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(120);
pub const POLL: Duration = Duration::from_millis(10);

pub struct Daemon {
    name: String,
    child: Child,
    log: PathBuf,
}

impl Daemon {
    /// Starts `command` with its standard error in a new file at `log`.
    pub fn spawn(mut command: Command, log: &Path) -> Result<Self> {
        let name = command.get_program().display().to_string();
        let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(File::create(log)?).spawn();
        Ok(Self { child: child.with_context(|| format!("cannot run {name}"))?, name, log: log.to_owned() })
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().cast_signed())
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy_owned(fs::read(&self.log).unwrap_or_default())
    }

    pub async fn wait_until(&mut self, ready: impl Fn(&Self) -> bool) -> Result<()> {
        let started = Instant::now();
        while !ready(self) {
            if let Some(status) = self.child.try_wait()? {
                bail!("{} stopped ({status}):\n{}", self.name, self.log().trim_end());
            }
            self.pause(started, "get ready").await?;
        }
        Ok(())
    }

    pub async fn exited(&mut self) -> Result<()> {
        let started = Instant::now();
        while self.child.try_wait()?.is_none() {
            self.pause(started, "stop").await?;
        }
        Ok(())
    }

    async fn pause(&self, started: Instant, goal: &str) -> Result<()> {
        if started.elapsed() > PATIENCE {
            bail!("{} did not {goal} within {PATIENCE:?}:\n{}", self.name, self.log().trim_end());
        }
        tokio::time::sleep(POLL).await;
        Ok(())
    }

    /// Signals the server and its children. Each Postgres backend has a process group of its own, so they
    /// are listed, with the server stopped so that it neither forks nor reaps one meanwhile.
    pub fn signal_all(&self, signal: Signal) -> Result<()> {
        kill(self.pid(), Signal::SIGSTOP)?;
        let listed = Command::new("pgrep").arg("-P").arg(self.pid().to_string()).output();
        if let Ok(listed) = &listed {
            for child in String::from_utf8_lossy(&listed.stdout).lines().filter_map(|pid| pid.parse().ok()) {
                // A child may be exiting.
                let _ = kill(Pid::from_raw(child), signal);
            }
        }
        kill(self.pid(), signal)?;
        if !matches!(signal, Signal::SIGSTOP | Signal::SIGKILL) {
            kill(self.pid(), Signal::SIGCONT)?;
        }
        listed.map(drop).context("cannot run pgrep, which the procps package provides")
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if matches!(self.child.try_wait(), Ok(None)) {
            let _ = self.signal_all(Signal::SIGKILL);
            let _ = self.child.wait();
        }
        // The children share this pipe, so its end means that the last has let go of the server's files.
        if let Some(mut stdout) = self.child.stdout.take() {
            let _ = std::io::copy(&mut stdout, &mut std::io::sink());
        }
    }
}

/// The directories of `PATH`, in order.
pub fn path_dirs() -> Vec<PathBuf> {
    std::env::var_os("PATH").map_or_default(|path| std::env::split_paths(&path).collect())
}
