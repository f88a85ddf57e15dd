//! Where a dependency or a SQL parameter gets its value: what is written between braces.

use std::fmt;

use http::HeaderName;
use serde_json_path::JsonPath;

use super::paths::is_parameter_name;

const MAX_FILTERS: usize = 6;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// `{id}`
    Path(String),
    /// `{?id}`
    Query(String),
    /// `{header.X-Tenant}`
    Header(HeaderName),
    /// `{host}`, without its port.
    Host,
    /// `{jwt.tenant_id}`. Dots lead into nested claims.
    Jwt(String),
    /// `{$.items[*].id}`
    Response(ResponsePath),
    /// `'active'`, `42` or `true`
    Literal(String),
}

/// A JSONPath, cut at each `[*]` so that an empty list can be told from a missing field.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ResponsePath {
    text: String,
    /// Each step after the first applies to every item of what the one before found.
    pub steps: Vec<JsonPath>,
}

impl ResponsePath {
    /// The path up to its last step that picks from a list or finds several values, if it has one.
    pub fn list(&self) -> Option<&str> {
        let is_name = |inside: &str| inside.starts_with(['\'', '"']) && !inside.contains(',');
        let bracket = self
            .text
            .rmatch_indices(']')
            .find(|(end, _)| self.text[..*end].rsplit_once('[').is_none_or(|(_, inside)| !is_name(inside)));
        let descent = self.text.contains("..").then(|| self.text.len() - 1);
        let end = [bracket.map(|(end, _)| end), self.text.rfind('*'), descent].into_iter().flatten().max()?;
        self.text.get(..=end)
    }

    /// For a path such as `$.items[*].a.b`, which finds exactly one value in each item, the list's own path.
    pub fn list_of_field(&self) -> Option<&str> {
        let (list, field) = self.text.rsplit_once("[*]")?;
        (self.steps.len() > 1 && !field.contains(['[', '*'])).then_some(list)
    }

    fn parse(text: &str) -> Result<Self, String> {
        let parse =
            |path: &str| JsonPath::parse(path).map_err(|cause| format!("{text} is not a JSONPath: {cause}"));
        // The parser's time doubles with each level of nesting.
        if text.matches(['?', '(']).count() > MAX_FILTERS {
            return Err(format!("{text} has more than {MAX_FILTERS} filters and parentheses"));
        }
        let whole = parse(text)?;
        // Within quotes or a filter, or after `..`, `[*]` is not a step of the path.
        let steps = if text.contains(['?', '\'', '"']) || text.contains("..") {
            vec![whole]
        } else {
            text[1..].split("[*]").map(|step| parse(&format!("${step}"))).collect::<Result<_, _>>()?
        };
        Ok(Self { text: text.to_owned(), steps })
    }
}

impl Source {
    /// Takes `{...}` from the front of `rest`.
    pub(super) fn take(rest: &mut &str) -> Result<Self, String> {
        let unclosed = || format!("the {{ of {rest:?} is never closed");
        let (inside, after) =
            rest.strip_prefix('{').and_then(|open| open.split_once('}')).ok_or_else(unclosed)?;
        *rest = after;
        let inside = inside.trim();
        let named = |name: &str| !name.is_empty() && !name.contains(char::is_whitespace);
        if inside.starts_with('$') {
            return ResponsePath::parse(inside).map(Self::Response);
        }
        if let Some(name) = inside.strip_prefix('?').filter(|name| named(name)) {
            return Ok(Self::Query(name.to_owned()));
        }
        let bare = inside.trim_start_matches('*');
        match inside.split_once('.') {
            Some(("header", name)) => match name.parse::<HeaderName>() {
                Ok(name) if name == http::header::HOST => Ok(Self::Host),
                Ok(name) if name == http::header::COOKIE => {
                    Err("a value cannot be read from cookies".to_owned())
                }
                Ok(name) => Ok(Self::Header(name)),
                Err(_) => Err(format!("{name:?} is not the name of a header")),
            },
            Some(("jwt", claim)) if named(claim) => Ok(Self::Jwt(claim.to_owned())),
            None if inside == "host" => Ok(Self::Host),
            None if is_parameter_name(bare) && bare != "host" => Ok(Self::Path(bare.to_owned())),
            _ => Err(format!(
                "{{{inside}}} is not one of {{name}}, {{?name}}, {{header.Name}}, {{host}}, {{jwt.claim}} or {{$.path}}"
            )),
        }
    }

    /// Whether `name`, a key of `params`, means this value.
    pub(super) fn is_called(&self, name: &str) -> bool {
        match self {
            Self::Path(own) => own == name,
            Self::Query(own) => own == name.trim_prefix('?'),
            Self::Header(own) => name.strip_prefix("header.").is_some_and(|name| own == name),
            Self::Host => name == "host",
            Self::Jwt(claim) => name.strip_prefix("jwt.") == Some(claim),
            Self::Response(path) => path.text == name,
            Self::Literal(_) => false,
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(name) => write!(f, "{{{name}}}"),
            Self::Query(name) => write!(f, "{{?{name}}}"),
            Self::Header(name) => write!(f, "{{header.{name}}}"),
            Self::Host => f.write_str("{host}"),
            Self::Jwt(claim) => write!(f, "{{jwt.{claim}}}"),
            Self::Response(path) => write!(f, "{{{}}}", path.text),
            Self::Literal(text) => write!(f, "'{}'", text.replace('\'', "''")),
        }
    }
}
