//! Gives psql and seawall the same connection string, environment and home directory.

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use futures_util::StreamExt;
use tempfile::TempDir;
use tokio::process::Command;

use crate::harness::{Database, command};

/// It takes all three kinds of connection: seawall's own, the stream's, and that of SQL routes.
const CONFIG: &str = "postgres.url = '${DATABASE_URL}'
    [[route]]
    path = '/items/{id}'
    sql = 'select name from items where id = {id}'";

#[derive(Clone, Copy, Debug)]
pub enum Verdict {
    /// Both reach the primary.
    Works,
    /// The same, but a psql from before this version does not know a parameter.
    Since(i64),
    /// Neither does, and seawall says this.
    Fails(&'static str),
    /// psql refuses it.
    OnlySeawall,
}

/// A connection string, and variables such as `A=1 B=2`.
pub type Case = (&'static str, &'static str, Verdict);

pub struct Judge {
    home: TempDir,
    psql: PathBuf,
    /// What `$NAME` stands for in cases and files.
    names: Vec<(String, String)>,
}

impl Judge {
    pub fn new(db: &Database) -> Self {
        let home = TempDir::new().unwrap();
        let path = home.path().display().to_string();
        let judge = Self { home, psql: db.server.program("psql"), names: Vec::new() };
        judge.write("seawall.toml", CONFIG);
        judge.with("PORT", db.server.port()).with("HOME", path)
    }

    pub fn with(mut self, name: &str, value: impl ToString) -> Self {
        self.names.push((format!("${name}"), value.to_string()));
        self
    }

    pub fn home(&self) -> &Path {
        self.home.path()
    }

    pub fn expand(&self, text: &str) -> String {
        self.names.iter().fold(text.into(), |text, (name, value)| text.replace(name, value))
    }

    /// Writes a file in the home directory that only its owner can read.
    pub fn write(&self, name: &str, text: &str) -> PathBuf {
        let path = self.home().join(name);
        let file = std::fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(&path);
        file.unwrap().write_all(self.expand(text).as_bytes()).unwrap();
        path
    }

    pub async fn try_all(&self, cases: &[Case]) {
        let mistakes = futures_util::stream::iter(cases).map(|case| self.mistake(*case)).buffered(3);
        let mistakes: Vec<_> = mistakes.filter_map(std::future::ready).collect().await;
        assert!(mistakes.is_empty(), "{} of {}:\n{}", mistakes.len(), cases.len(), mistakes.join("\n"));
    }

    /// Whether seawall succeeded, and what it printed.
    pub async fn seawall(&self, args: &[&str], url: &str, variables: &str) -> (bool, String) {
        self.run(self.prepare(command().into(), url, variables).args(args)).await
    }

    pub fn prepare(&self, mut program: Command, url: &str, variables: &str) -> Command {
        program
            .env_clear()
            .env("HOME", self.home())
            .env("PGSYSCONFDIR", self.home())
            .current_dir(self.home());
        let variables = self.expand(variables);
        program.envs(variables.split_whitespace().map(|pair| pair.split_once('=').unwrap()));
        program.env("DATABASE_URL", self.expand(url)).kill_on_drop(true);
        program
    }

    /// The major version of psql, which is also the server's.
    pub async fn version(&self) -> i64 {
        let (_, text) = self.run(Command::new(&self.psql).arg("--version")).await;
        text.split(|c: char| !c.is_ascii_digit()).find_map(|digits| digits.parse().ok()).unwrap()
    }

    async fn mistake(&self, (url, variables, verdict): Case) -> Option<String> {
        let mut psql = self.prepare(Command::new(&self.psql), url, variables);
        let query = "select 'is a primary' where not pg_is_in_recovery()";
        let (_, psql) = self.run(psql.args(["-XwAtc", query, "--dbname", &self.expand(url)])).await;
        let psql_works = psql.contains("is a primary");
        let (works, text) = self.seawall(&["check"], url, variables).await;
        let is_right = match verdict {
            Verdict::Works => works && psql_works,
            Verdict::Since(version) => works && psql_works == (self.version().await >= version),
            Verdict::Fails(cause) => !works && !psql_works && text.contains(&self.expand(cause)),
            Verdict::OnlySeawall => works && !psql_works,
        };
        (!is_right || text.contains("hunter2"))
            .then(|| format!("=== {verdict:?}: {variables} {url}\npsql: {psql}\nseawall: {text}"))
    }

    async fn run(&self, program: &mut Command) -> (bool, String) {
        let output = program.output().await.unwrap();
        (output.status.success(), String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into())
    }
}
