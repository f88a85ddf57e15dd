//! `seawall check`

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, bail};

use crate::check::Level;
use crate::config::Config;

#[derive(clap::Args)]
#[command(
    after_help = "It exits with 1 if it finds an error, and with 0 if it finds only warnings and notes."
)]
pub struct Args {
    /// The config to check
    #[arg(long, short, value_name = "FILE", env = "SEAWALL_CONFIG", default_value = super::CONFIG_FILE)]
    config: PathBuf,
}

pub fn run(args: &Args) -> Result<()> {
    let config = Config::load(&args.config)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let report = runtime.block_on(crate::check::run(&config));
    write!(std::io::stdout(), "{report}")?;
    match report.count(Level::Error) {
        0 => Ok(writeln!(std::io::stdout(), "\n{} is ready to run.", args.config.display())?),
        1 => bail!("there is one problem to mend"),
        errors => bail!("there are {errors} problems to mend"),
    }
}
