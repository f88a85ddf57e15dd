use std::fs::File;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Instant;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use seawall::demo::free_port;
use serde_json::Value;
use tempfile::TempDir;

use super::{Answer, get, send, until};

/// The seawall binary, running. It is killed when dropped, and shows its log if the test has failed.
pub struct Seawall {
    pub port: u16,
    pub admin_port: u16,
    child: Child,
    args: Vec<String>,
    variables: Vec<(String, String)>,
    directory: TempDir,
}

/// `SEAWALL_TEST_BIN` names another build to test, such as a release build.
pub fn command() -> Command {
    Command::new(std::env::var("SEAWALL_TEST_BIN").as_deref().unwrap_or(env!("CARGO_BIN_EXE_seawall")))
}

/// Lays one TOML text over another. Tables are merged, and anything else, routes too, is replaced.
pub fn merge(base: &str, over: &str) -> String {
    fn merge_into(base: &mut toml::Table, over: toml::Table) {
        for (key, value) in over {
            match (base.get_mut(&key), value) {
                (Some(toml::Value::Table(base)), toml::Value::Table(over)) => merge_into(base, over),
                (_, value) => drop(base.insert(key, value)),
            }
        }
    }
    let mut merged = base.parse().unwrap();
    merge_into(&mut merged, over.parse().unwrap());
    merged.to_string()
}

impl Seawall {
    /// Returns once it takes connections. The addresses to listen on are added to `config`.
    pub async fn start(config: &str) -> Self {
        Self::start_with(config, &[]).await
    }

    /// `args` follow `seawall run --config FILE`.
    pub async fn start_with(config: &str, args: &[&str]) -> Self {
        Self::launch(config, args, &[]).await
    }

    /// With these variables added to its environment.
    pub async fn start_in(config: &str, variables: &[(&str, &str)]) -> Self {
        Self::launch(config, &[], variables).await
    }

    async fn launch(config: &str, args: &[&str], variables: &[(&str, &str)]) -> Self {
        let (port, admin_port, directory) =
            (free_port().unwrap(), free_port().unwrap(), TempDir::new().unwrap());
        let listen =
            format!("workers = 2\nlisten = '127.0.0.1:{port}'\nadmin.listen = '127.0.0.1:{admin_port}'");
        std::fs::write(directory.path().join("seawall.toml"), merge(&listen, config)).unwrap();
        let args: Vec<_> = args.iter().map(ToString::to_string).collect();
        let variables: Vec<_> = variables.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        let mut sea = Self {
            port,
            admin_port,
            child: spawn(&directory, &args, &variables),
            args,
            variables,
            directory,
        };
        sea.listening().await;
        sea
    }

    /// Starts it again on the same ports, killing it first if need be.
    pub async fn restart(&mut self) {
        self.kill();
        self.child = spawn(&self.directory, &self.args, &self.variables);
        self.listening().await;
    }

    async fn listening(&mut self) {
        until("seawall listens", async || {
            assert_eq!(self.child.try_wait().unwrap(), None, "seawall has exited");
            tokio::net::TcpStream::connect(("127.0.0.1", self.admin_port)).await.is_ok()
        })
        .await;
    }

    pub fn url(&self, target: &str) -> String {
        format!("http://127.0.0.1:{}{target}", self.port)
    }

    pub fn admin_url(&self, target: &str) -> String {
        format!("http://127.0.0.1:{}{target}", self.admin_port)
    }

    pub fn config_file(&self) -> PathBuf {
        self.directory.path().join("seawall.toml")
    }

    /// Merges `change` into its config file.
    pub fn edit_config(&self, change: &str) {
        let config = merge(&std::fs::read_to_string(self.config_file()).unwrap(), change);
        std::fs::write(self.config_file(), config).unwrap();
    }

    pub async fn reload(&self, change: &str) -> Answer {
        self.edit_config(change);
        send("POST", &self.admin_url("/reload"), &[], "").await
    }

    /// The host is the same whatever the port, as it is for instances behind one load balancer.
    pub async fn send(&self, method: &str, target: &str, headers: &[(&str, &str)], body: &str) -> Answer {
        let host = (!headers.iter().any(|(name, _)| name.eq_ignore_ascii_case("host")))
            .then_some(("host", "api.test"));
        send(method, &self.url(target), &headers.iter().copied().chain(host).collect::<Vec<_>>(), body).await
    }

    pub async fn get(&self, target: &str) -> Answer {
        self.get_with(target, &[]).await
    }

    pub async fn get_with(&self, target: &str, headers: &[(&str, &str)]) -> Answer {
        self.send("GET", target, headers, "").await
    }

    /// Asserts a GET's body and the `detail` of its `Cache-Status`.
    pub async fn expect(&self, target: &str, body: &str, reason: &str) {
        let answer = self.get(target).await;
        assert_eq!((answer.text(), answer.reason()), (body, reason), "GET {target}");
    }

    /// Gets each target until it is a hit in memory.
    pub async fn warm(&self, targets: &[&str]) {
        for target in targets {
            until(&format!("{target} is cached"), async || self.get(target).await.reason() == "memory").await;
        }
    }

    /// Runs a subcommand against this instance. The error is what it printed if it failed.
    pub async fn cli(&self, args: &[&str]) -> Result<String, String> {
        let mut run = tokio::process::Command::from(command());
        let output = run.args(args).arg("--config").arg(self.config_file()).output().await.unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    }

    pub async fn status(&self) -> Value {
        get(&self.admin_url("/status")).await.json()
    }

    pub async fn live(&self) {
        self.until_status("seawall is live", |status| status["state"] == "live").await;
    }

    /// Waits until it is degraded for a reason that contains `text`, and returns that reason.
    pub async fn degraded(&self, text: &str) -> String {
        let reason = |status: &Value| status["reason"].as_str().unwrap_or_default().to_owned();
        reason(
            &self
                .until_status(text, |status| status["state"] == "degraded" && reason(status).contains(text))
                .await,
        )
    }

    /// Waits until a heartbeat that begins after this call has passed.
    pub async fn caught_up(&self) {
        let since = Instant::now();
        until("the feed has caught up", async || {
            let waited = since.elapsed().as_millis() as u64;
            self.status().await["feed"]["confirmed_ms_ago"].as_u64().is_some_and(|ago| ago < waited)
        })
        .await;
    }

    pub async fn until_status(&self, what: &str, condition: impl Fn(&Value) -> bool) -> Value {
        let (mut status, last) = (Value::Null, self.directory.path().join("status"));
        until(what, async || {
            status = self.status().await;
            std::fs::write(&last, status.to_string()).unwrap();
            condition(&status)
        })
        .await;
        status
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.directory.path().join("log")).unwrap()
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    pub async fn exited(&mut self) -> ExitStatus {
        until("seawall has exited", async || self.child.try_wait().unwrap().is_some()).await;
        self.child.wait().unwrap()
    }
}

fn spawn(directory: &TempDir, args: &[String], variables: &[(String, String)]) -> Child {
    let log = File::options().create(true).append(true).open(directory.path().join("log")).unwrap();
    let mut run = command();
    run.arg("run").arg("--config").arg(directory.path().join("seawall.toml")).args(args);
    run.envs(variables.iter().cloned());
    run.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap()
}

impl Drop for Seawall {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let status = std::fs::read_to_string(self.directory.path().join("status")).unwrap_or_default();
            eprintln!("--- seawall on port {}, last seen as {status}\n{}", self.port, self.log());
        }
    }
}
