//! `seawall purge`.

use std::io::Write;

use anyhow::Result;

use super::remote::Remote;
use crate::proxy::Purge;

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  seawall purge --url /products/42\n  seawall purge --row 'products.id = 42'"
)]
pub struct Args {
    #[command(flatten)]
    what: What,
    #[command(flatten)]
    remote: Remote,
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct What {
    /// Every variant of a path and query, on any host. With a *, every route that it could match
    #[arg(long)]
    url: Option<String>,
    /// Every entry of a route, named by its path in the config
    #[arg(long, value_name = "PATH")]
    route: Option<String>,
    /// What a change to a row would invalidate
    #[arg(long, value_name = "TABLE.COLUMN = VALUE")]
    row: Option<String>,
    /// Everything that depends on a table
    #[arg(long)]
    table: Option<String>,
    /// Responses that list this in their Surrogate-Key header
    #[arg(long, value_name = "KEY")]
    surrogate_key: Option<String>,
    /// Everything, backup copies included
    #[arg(long)]
    all: bool,
}

pub fn run(Args { what, remote }: Args) -> Result<()> {
    let purge = (what.url.map(Purge::Url))
        .or(what.route.map(Purge::Route))
        .or(what.row.map(Purge::Row))
        .or(what.table.map(Purge::Table))
        .or(what.surrogate_key.map(Purge::SurrogateKey))
        .unwrap_or(Purge::All(what.all));
    let answer: serde_json::Value = remote.post("/purge", &purge)?;
    Ok(writeln!(std::io::stdout(), "Purged {}.", answer["purged"].as_str().unwrap_or_default())?)
}
