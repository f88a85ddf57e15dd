//! Mistakes in a config, shown with their file, line and fix, and without the passwords on that line.

use std::fmt;
use std::ops::Range;

use miette::{
    GraphicalReportHandler, GraphicalTheme, LabeledSpan, MietteDiagnostic, MietteError, MietteSpanContents,
    Report, SourceCode, SourceSpan, SpanContents,
};

/// A mistake at a place in a text.
#[derive(Debug)]
pub struct Problem {
    span: Range<usize>,
    message: String,
    fix: Option<String>,
    hide_value: bool,
}

impl Problem {
    pub fn new(span: Range<usize>, message: impl Into<String>) -> Self {
        Self { span, message: message.into(), fix: None, hide_value: false }
    }

    pub fn syntax(text: &str, error: &toml::de::Error) -> Self {
        let span = error.span().unwrap_or_default();
        let line = &text[line_around(text, span.start)];
        let problem = Self::new(span, error.message());
        if line.contains(['“', '”', '‘', '’']) {
            problem.fix("replace the curly quotes with straight ones (\")")
        } else if line.contains(['\u{a0}', '\u{200b}', '\u{202f}', '\u{feff}']) {
            problem.fix("this line has a no-break or invisible space; type it again")
        } else if error.message().contains("duplicate") {
            problem.fix("set it once; each route begins with [[route]], in double brackets")
        } else {
            problem.fix("the file is TOML: `key = value`, with text in quotes, as in ttl = \"5m\"")
        }
    }

    #[must_use]
    pub fn fix(self, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }

    #[must_use]
    pub fn or_fix(self, fix: impl FnOnce() -> String) -> Self {
        Self { fix: self.fix.or_else(|| Some(fix())), ..self }
    }

    /// For a line whose value may be a secret of any form.
    #[must_use]
    pub fn hiding_value(self) -> Self {
        Self { hide_value: true, ..self }
    }
}

/// The one of `known` that `word` is most likely a slip for.
pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    // Jaro-Winkler finds `memory` in `memory_size`, but misses a slip in a word as short as `url`.
    let score =
        |name| if strsim::osa_distance(&word, name) <= 1 { 1.0 } else { strsim::jaro_winkler(&word, name) };
    let scored = known.into_iter().map(|name| (score(name), name));
    scored.filter(|(score, _)| *score > 0.75).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
}

/// Why a config cannot be used. It displays as a whole report, ready to print.
pub struct ConfigError {
    report: String,
}

impl ConfigError {
    pub(super) fn new(name: &str, text: &str, problem: Problem) -> Self {
        let Problem { span, message, fix, hide_value } = problem;
        let mut diagnostic = MietteDiagnostic::new(format!("{name}: {message}"));
        diagnostic.help = fix;
        let report = if span == (0..0) {
            Report::new(diagnostic)
        } else {
            let line = line_around(text, span.start);
            let above = text[..line.start].matches('\n').count();
            let place = |offset: usize| offset.min(line.end) - line.start;
            let mut shown = OneLine { above, text: mask(&text[line.clone()], hide_value) + " " };
            if let Some(written) = text.get(span.clone()).filter(|written| is_lone_variable(written)) {
                shown.text.replace_range(place(span.start)..place(span.end), written);
            }
            diagnostic.message = format!("{name}:{}: {message}", above + 1);
            diagnostic.labels = Some(vec![LabeledSpan::underline(place(span.start)..place(span.end))]);
            Report::new(diagnostic).with_source_code(shown)
        };
        let handler = GraphicalReportHandler::new_themed(GraphicalTheme::unicode_nocolor());
        let mut rendered = String::new();
        match handler.with_wrap_lines(false).render_report(&mut rendered, &*report) {
            Ok(()) => Self { report: rendered.trim_start_matches([' ', '×']).trim_end().to_owned() },
            Err(_) => Self { report: report.to_string() },
        }
    }

    pub(super) fn unreadable(name: &str, cause: &std::io::Error) -> Self {
        let fix = match cause.kind() {
            std::io::ErrorKind::InvalidData => "\n  help: save the file as UTF-8",
            std::io::ErrorKind::NotFound => {
                "\n  help: name the file with --config, or write one with `seawall init`"
            }
            _ => "",
        };
        Self { report: format!("cannot read {name}: {cause}{fix}") }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.report)
    }
}

impl fmt::Debug for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.report)
    }
}

impl std::error::Error for ConfigError {}

/// All that the renderer is given of a file, so that no other line can show a password.
struct OneLine {
    above: usize,
    text: String,
}

impl SourceCode for OneLine {
    fn read_span<'a>(
        &'a self,
        _: &SourceSpan,
        _: usize,
        _: usize,
    ) -> Result<Box<dyn SpanContents<'a> + 'a>, MietteError> {
        Ok(Box::new(MietteSpanContents::new(
            self.text.as_bytes(),
            (0..self.text.len()).into(),
            self.above,
            0,
            1,
        )))
    }
}

fn line_around(text: &str, offset: usize) -> Range<usize> {
    let offset = text.floor_char_boundary(offset);
    let start = text[..offset].rfind('\n').map_or(0, |newline| newline + 1);
    start..text[offset..].find(['\r', '\n']).map_or(text.len(), |end| offset + end)
}

pub fn is_variable_name(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

/// Whether a value is written as `"${NAME}"`, which says where a secret is and nothing of it.
fn is_lone_variable(written: &str) -> bool {
    let name = written.trim_matches(['"', '\'']).strip_circumfix("${", '}');
    name.is_some_and(is_variable_name)
}

/// Stars out what could be a secret, byte for byte so that offsets hold. The line may not be valid TOML.
fn mask(line: &str, hide_value: bool) -> String {
    let lower = line.to_ascii_lowercase();
    let value = line.find('=').map_or(0, |equals| equals + 1);
    let mut hidden: Vec<Range<usize>> = Vec::new();
    if (hide_value && value > 0) || nearest(line[..value].trim_matches([' ', '\t', '=']), ["token"]).is_some()
    {
        hidden.push(value..line.len());
    }
    for word in ["token", "pass", "pwd", "secret"] {
        for (at, _) in lower.match_indices(word).filter(|(at, _)| !lower[..*at].ends_with("max_")) {
            let after = lower[at..].trim_start_matches(|c: char| c.is_alphabetic() || "_ \t\"'".contains(c));
            if after.starts_with(['=', ':']) {
                hidden.push(line.len() - after.len() + 1..line.len());
            }
        }
    }
    match (line.find("://"), line.rfind('@')) {
        (Some(scheme), Some(at)) if scheme < at => hidden.push(scheme + 3..at),
        // An unfinished URL may end inside its password.
        (Some(scheme), _) if line.matches('"').count() % 2 == 1 => hidden.push(scheme + 3..line.len()),
        (None, Some(at)) if !line.contains("{$") => hidden.push(if value < at { value } else { 0 }..at),
        _ => {}
    }
    let mut masked = String::with_capacity(line.len());
    for (at, character) in line.char_indices() {
        if character != ' ' && hidden.iter().any(|range| range.contains(&at)) || character.is_control() {
            masked
                .extend(std::iter::repeat_n(if character == '\t' { ' ' } else { '*' }, character.len_utf8()));
        } else {
            masked.push(character);
        }
    }
    masked
}
