//! Calling a running instance's admin server.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use http::header::AUTHORIZATION;
use http::{HeaderMap, Method};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::CONFIG_FILE;
use crate::config::{Admin, Secret};
use crate::load::{Client, Target};

const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
#[command(next_help_heading = "The instance")]
pub struct Remote {
    /// A config file to take the admin address and token from [default: seawall.toml, if it exists]
    #[arg(long, short, value_name = "FILE", env = "SEAWALL_CONFIG")]
    config: Option<PathBuf>,
    /// The admin server's address, or its http:// or https:// URL. With this, no config file is read
    #[arg(long, value_name = "ADDRESS", env = "SEAWALL_ADMIN")]
    admin: Option<String>,
    /// The admin token
    #[arg(long, env = "SEAWALL_ADMIN_TOKEN", hide_env_values = true)]
    token: Option<String>,
}

impl Remote {
    pub fn post<T: DeserializeOwned>(&self, path: &str, body: &impl Serialize) -> Result<T> {
        let (address, token) = self.find()?;
        ensure!(!address.contains('@'), "--admin cannot hold credentials: use --token");
        let Target { server, path: prefix } = address.parse().context("--admin is not valid")?;
        let prefix = prefix.map_or_default(|prefix| prefix.to_string());
        let path = format!("{}{path}", prefix.trim_end_matches('/'));
        let mut headers = HeaderMap::new();
        if let Some(token) = token {
            let bearer = format!("Bearer {}", token.expose()).parse().context("the token is not valid")?;
            headers.insert(AUTHORIZATION, bearer);
        }

        let mut connection = Client::new(headers, TIMEOUT).connection(&server);
        let exchange = connection.send(Method::POST, &path, serde_json::to_vec(body)?.into(), true);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let answer = runtime.block_on(exchange).with_context(|| {
            format!("no answer from an admin server at {server}. Is seawall running? See --admin")
        })?;
        if !answer.status.is_success() {
            let problem: serde_json::Value = serde_json::from_slice(&answer.body).unwrap_or_default();
            bail!(
                "{}",
                problem["detail"].as_str().unwrap_or(&format!("{server} answered {}", answer.status))
            );
        }
        serde_json::from_slice(&answer.body)
            .with_context(|| format!("{server} is not seawall's admin server"))
    }

    /// The address and the token. A file's token goes only to that file's address.
    fn find(&self) -> Result<(String, Option<Secret>)> {
        let token = self.token.as_deref().map(Secret::new);
        if let Some(address) = &self.admin {
            return Ok((address.clone(), token));
        }
        let file = self.config.as_deref().or(Some(Path::new(CONFIG_FILE)).filter(|file| file.exists()));
        let Admin { mut listen, token } = match file {
            Some(file) => Admin::load(file, token)?,
            None => Admin { token, ..Admin::default() },
        };
        if listen.ip().is_unspecified() {
            listen.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        Ok((listen.to_string(), token))
    }
}
