//! `seawall explain`.

use std::io::Write;

use anyhow::{Context, Result};

use super::remote::Remote;
use crate::proxy::{Explanation, Question};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  seawall explain /products/42\n  \
                        seawall explain http://shop.example/products/42 -H 'Accept: application/json'")]
pub struct Args {
    /// A path with its query, or a whole URL
    url: String,
    /// A request header, as for curl. As with curl, Accept is */* unless given
    #[arg(long = "header", short = 'H', value_name = "NAME: VALUE")]
    headers: Vec<String>,
    #[command(flatten)]
    remote: Remote,
}

pub fn run(args: Args) -> Result<()> {
    let mut headers = Vec::new();
    for header in &args.headers {
        let (name, value) = header.split_once(':').context("write a header as 'Name: value'")?;
        headers.push((name.trim().to_ascii_lowercase(), value.to_owned()));
    }
    if headers.iter().all(|(name, _)| name != "accept") {
        headers.push(("accept".into(), "*/*".into()));
    }
    headers.retain(|(_, value)| !value.trim().is_empty());
    let question = Question { url: args.url, headers };
    let explanation: Explanation = args.remote.post("/explain", &question)?;
    for (label, text) in explanation.lines {
        writeln!(std::io::stdout(), "{label:<12} {}", text.replace(char::is_control, " "))?;
    }
    Ok(())
}
