//! `seawall init`

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::config::{Config, OriginUrl, Secret};
use crate::init::{self, Wishes, openapi};
use crate::postgres::Database;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  export DATABASE_URL=postgres://app@localhost/shop\n  \
                        seawall init --origin http://127.0.0.1:8000 --openapi openapi.yaml")]
pub struct Args {
    /// The database to read. A URL with a password is not written to the file
    #[arg(long, value_name = "URL", env = "DATABASE_URL", hide_env_values = true)]
    database_url: String,

    /// Where the API listens
    #[arg(long, value_name = "URL", default_value = "http://127.0.0.1:3000")]
    origin: String,

    /// The API's OpenAPI document, in JSON or YAML. Without one, each table gets /TABLE and /TABLE/{id}
    #[arg(long, value_name = "FILE")]
    openapi: Option<PathBuf>,

    /// Put this before every path, such as /api
    #[arg(long, value_name = "PATH")]
    prefix: Option<String>,

    /// End every path with a slash, as Django does
    #[arg(long)]
    trailing_slash: bool,

    /// The file to write, or - for standard output
    #[arg(long, short, value_name = "FILE", default_value = super::CONFIG_FILE)]
    output: PathBuf,

    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
}

pub fn run(args: Args) -> Result<()> {
    let origin: OriginUrl =
        args.origin.parse().map_err(anyhow::Error::msg).context("--origin cannot be used")?;
    let url = args.database_url.trim();
    let database = Database::new(url)?;
    let read = |path: &PathBuf| {
        let endpoints =
            std::fs::read_to_string(path).map_err(Into::into).and_then(|text| openapi::endpoints(&text));
        endpoints.with_context(|| format!("cannot read {}", path.display()))
    };
    let from_environment = std::env::var("DATABASE_URL").is_ok_and(|exported| exported.trim() == url);
    let can_be_written = !from_environment && !Secret::new(url).has_password();
    let prefix = args.prefix.as_deref().unwrap_or_default().trim_matches('/');
    let wishes = Wishes {
        origin,
        postgres_url: if can_be_written { url } else { "${DATABASE_URL}" }.to_owned(),
        endpoints: args.openapi.as_ref().map(read).transpose()?,
        prefix: if prefix.is_empty() { String::new() } else { format!("/{prefix}") },
        trailing_slash: args.trailing_slash,
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let draft = runtime.block_on(init::draft(&database, wishes))?;

    let name = args.output.display().to_string();
    write(&args.output, &draft.text, args.force)?;
    Config::parse_with(&name, &draft.text, &|_| Some(url.to_owned()))
        .context("the new config needs mending by hand")?;
    if name != "-" {
        eprintln!("Wrote {name}, with {} cached routes and {} uncached.", draft.cached, draft.uncached);
        eprintln!("Read its guesses, then run: seawall check --config {name}");
    }
    if !can_be_written && !from_environment {
        eprintln!(
            "It reads the database's URL from the environment, to keep the password out: export DATABASE_URL."
        );
    }
    Ok(())
}

fn write(path: &Path, text: &str, force: bool) -> Result<()> {
    if path == "-" {
        return Ok(std::io::stdout().write_all(text.as_bytes())?);
    }
    let file = if force { std::fs::File::create(path) } else { std::fs::File::create_new(path) };
    match file.and_then(|mut file| file.write_all(text.as_bytes())) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("{} exists. Choose another file with --output, or replace it with --force", path.display())
        }
        written => written.with_context(|| format!("cannot write {}", path.display())),
    }
}
