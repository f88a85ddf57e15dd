//! The patterns of `params`, which pick a column's value out of a longer parameter.

use std::fmt;
use std::str::FromStr;

/// `{}` is the value, between fixed text. A `*` at either end stands for anything.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern {
    before: String,
    after: String,
}

impl Pattern {
    /// The value in `text`. Where a `*` leaves a choice, it is the shortest.
    pub fn extract<'a>(&self, text: &'a str) -> Option<&'a str> {
        let rest = match self.before.strip_prefix('*') {
            Some(mark) => {
                let end = match self.after.strip_suffix('*') {
                    Some(closing) => text.rfind(closing)?,
                    None => text.strip_suffix(&self.after)?.len(),
                };
                &text[text[..end].rfind(mark)? + mark.len()..]
            }
            None => text.strip_prefix(&self.before)?,
        };
        match self.after.strip_suffix('*') {
            Some(mark) => rest.split_once(mark).map(|(value, _)| value),
            None => rest.strip_suffix(&self.after),
        }
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parts = text.split_once("{}").filter(|(_, after)| !after.contains("{}"));
        let (before, after) =
            parts.ok_or_else(|| format!("{text:?} needs exactly one {{}}, where the value is"))?;
        let fixed = [before.trim_prefix('*'), after.trim_suffix('*')];
        if before == "*" || after == "*" || fixed.iter().any(|text| text.contains('*')) {
            return Err(format!("in {text:?}, a * must be at one end, with fixed text between it and {{}}"));
        }
        Ok(Self { before: before.to_owned(), after: after.to_owned() })
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{{}}{}", self.before, self.after)
    }
}
