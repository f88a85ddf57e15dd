//! Which path each request asks for.

use std::io::Read;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::target::{Target, Template};

/// Above the ids of most tables, yet a valid `integer`, so that the origin really has to look.
const MISSING: Range<u64> = 1_000_000_000..2_000_000_000;
const MAX_FILE: u64 = 256 << 20;

pub enum Keys {
    /// 1 to this number, again and again, so that all are first cached at nearly the same moment.
    Sweep(u64),
    Missing,
    /// The running total of each key's weight.
    Zipf(Vec<f64>),
    Replay {
        paths: Vec<Box<str>>,
        repeat: bool,
    },
}

pub struct Pick {
    pub path: String,
    pub key: Option<u64>,
}

impl Keys {
    /// Key `k` of 1 to `keys` is asked for in proportion to `1 / k^skew`.
    pub fn zipf(keys: u32, skew: f64) -> Self {
        let totals = (1..=keys).scan(0.0, |total, key| {
            *total += f64::from(key).powf(-skew);
            Some(*total)
        });
        Self::Zipf(totals.collect())
    }

    pub fn replay(file: &Path, repeat: bool) -> Result<Self> {
        let read = || {
            let mut bytes = Vec::new();
            std::fs::File::open(file)?.take(MAX_FILE + 1).read_to_end(&mut bytes)?;
            ensure!(bytes.len() as u64 <= MAX_FILE, "it is larger than {} MiB", MAX_FILE >> 20);
            parse_paths(&String::from_utf8(bytes).ok().context("it is not UTF-8 text")?)
        };
        Ok(Self::Replay {
            paths: read().with_context(|| format!("cannot replay {}", file.display()))?,
            repeat,
        })
    }

    /// How many requests there are, if they come to an end.
    pub fn limit(&self) -> Option<u64> {
        match self {
            Self::Replay { paths, repeat: false } => Some(paths.len() as u64),
            _ => None,
        }
    }

    /// What request number `turn` asks for.
    pub fn pick(&self, turn: u64, template: &Template) -> Pick {
        let key = match self {
            Self::Sweep(keys) => 1 + turn % keys,
            Self::Missing => fastrand::u64(MISSING),
            Self::Zipf(totals) => {
                let point = fastrand::f64() * totals.last().unwrap_or(&0.0);
                1 + totals.partition_point(|&total| total < point) as u64
            }
            Self::Replay { paths, .. } => {
                let path = &paths[(turn % paths.len() as u64) as usize];
                return Pick { key: template.key_of(path), path: path.to_string() };
            }
        };
        Pick { path: template.path(key), key: Some(key) }
    }
}

/// One path a line. Of a whole URL only the path is kept: a file never chooses where load goes.
fn parse_paths(text: &str) -> Result<Vec<Box<str>>> {
    let parse = |line: &str| {
        let path = match line {
            _ if line.starts_with('/') => Some(Template::new(line)?),
            _ if line.contains("://") => line.parse::<Target>()?.path,
            _ => bail!("it must be a path that begins with `/`, or a URL"),
        };
        Ok(path.map_or("/".into(), |path| path.to_string().into()))
    };
    let paths = (1..)
        .zip(text.trim_start_matches('\u{feff}').lines().flat_map(|line| line.split('\r')).map(str::trim))
        .filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
        .map(|(number, line)| parse(line).with_context(|| format!("line {number} is wrong")))
        .collect::<Result<Vec<_>>>()?;
    ensure!(!paths.is_empty(), "it holds no paths");
    Ok(paths)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zipf_keys_are_as_popular_as_their_rank_says() {
        fastrand::seed(1);
        let (keys, template) = (Keys::zipf(4, 1.0), Template::new("/{key}").unwrap());
        let mut counts = [0_u32; 5];
        for turn in 0..25_000 {
            counts[keys.pick(turn, &template).key.unwrap() as usize] += 1;
        }
        for (count, expected) in counts.into_iter().zip([0, 12_000, 6_000, 4_000, 3_000]) {
            assert!(count.abs_diff(expected) <= expected / 20, "{counts:?}");
        }
    }

    #[test]
    fn a_file_is_read_as_people_save_it() {
        let paths =
            parse_paths("\u{feff}/a\r\n\r\n# note\r\n  /é b?c=d  \r\nhttps://elsewhere.example/e").unwrap();
        assert_eq!(paths, ["/a", "/%C3%A9%20b?c=d", "/e"].map(Box::<str>::from));
        assert_eq!(parse_paths("/a\n\nGET /b").unwrap_err().to_string(), "line 3 is wrong");
        assert_eq!(parse_paths("/a\r/b\r").unwrap(), ["/a", "/b"].map(Box::<str>::from));
        assert!(parse_paths("# nothing\n").is_err());
    }
}
