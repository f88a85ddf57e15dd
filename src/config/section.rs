//! Defines a table of settings once, as a struct, its reader and its rows in the reference page.

use super::document::{Node, Value};
use super::error::{Problem, nearest};
use super::kinds::Kind;

pub struct Setting {
    pub name: &'static str,
    pub accepts: String,
    pub default: Option<&'static str>,
    pub required: bool,
    pub help: &'static str,
}

pub trait Section: Sized {
    fn settings() -> Vec<Setting>;

    /// Reads each setting by itself, passing over keys that are not this section's.
    fn fields(table: &Node) -> Result<Self, Problem>;

    fn read(table: &Node) -> Result<Self, Problem>;

    fn names() -> Vec<&'static str>;
}

/// Each setting is `name: Type = kind[, default toml];` under its help. `name as "key"` gives the field another
/// name than the key. `also` admits the keys of a second section; `derived` fields are left for `check`, which
/// sees the settings together.
macro_rules! section {
    (
        $(#[$attribute:meta])*
        pub struct $name:ident {
            $($(#[doc = $help:literal])+ $field:ident $(as $key:literal)?: $type:ty = $kind:expr $(, default $default:tt)?;)+
        }
        $(also { $(#[$other_attribute:meta])* $other:ident: $other_type:ty })?
        $(derived { $($(#[$derived_attribute:meta])* $derived:ident: $derived_type:ty,)+ })?
        $(check $check:path;)?
    ) => {
        $(#[$attribute])*
        #[derive(Clone, Debug)]
        pub struct $name {
            $($(#[doc = $help])+ pub $field: $type,)+
            $($(#[$other_attribute])* pub $other: $other_type,)?
            $($($(#[$derived_attribute])* pub $derived: $derived_type,)+)?
        }

        const _: () = {
            use $crate::config::{document::Node, error::Problem, kinds::Kind};
            use $crate::config::section::{Section, Setting, read_setting, refuse_unknown};

            impl Section for $name {
                fn names() -> Vec<&'static str> {
                    let own = [$([$($key,)? stringify!($field)][0]),+].into_iter();
                    own$(.chain(<$other_type>::names()))?.collect()
                }

                fn settings() -> Vec<Setting> {
                    vec![$(Setting {
                        name: [$($key,)? stringify!($field)][0],
                        accepts: $kind.accepts(),
                        default: [$(Some(stringify!($default)),)? None][0],
                        required: $kind.absent().is_none(),
                        help: concat!($($help),+),
                    }),+]
                }

                fn fields(table: &Node) -> Result<Self, Problem> {
                    Ok(Self {
                        $($field: read_setting(
                            table,
                            [$($key,)? stringify!($field)][0],
                            &$kind,
                            [$(Some(stringify!($default)),)? None][0],
                        )?,)+
                        $($other: <$other_type>::fields(table)?,)?
                        $($($derived: Default::default(),)+)?
                    })
                }

                fn read(table: &Node) -> Result<Self, Problem> {
                    refuse_unknown(table, &Self::names())?;
                    Self::fields(table)$(.and_then(|section| $check(section, table)))?
                }
            }
        };
    };
}
pub(super) use section;

/// A section with its defaults. `required` is an inline table of the settings that have none.
pub fn defaults<S: Section>(required: &'static str) -> S {
    Node::literal(required).and_then(|table| S::fields(&table)).expect("every default is a valid value")
}

pub fn read_setting<K: Kind>(
    table: &Node,
    name: &str,
    kind: &K,
    default: Option<&str>,
) -> Result<K::Value, Problem> {
    let fix = || format!("`{name}` takes {}", kind.accepts());
    match (table.get(name), default) {
        (Some(node), _) => kind.read(node).map_err(|problem| problem.or_fix(fix)),
        (None, Some(default)) => kind.read(&Node::literal(default)?),
        (None, None) => kind.absent().ok_or_else(|| table.problem(format!("`{name}` is missing")).fix(fix())),
    }
}

pub fn refuse_unknown(table: &Node, known: &[&str]) -> Result<(), Problem> {
    let Value::Table(entries) = &table.value else {
        return Err(table
            .problem("expected a table")
            .fix(format!("its keys are {}", known.join(", ")))
            .hiding_value());
    };
    let Some(entry) = entries.iter().find(|entry| !known.contains(&entry.key.as_str())) else {
        return Ok(());
    };
    let homes = super::settings::homes_of(&entry.key);
    let fix = match nearest(&entry.key, known.iter().copied()) {
        Some(name) if homes.is_empty() => format!("did you mean `{name}`?"),
        Some(name) => format!("did you mean `{name}`? `{}` belongs {}", entry.key, homes.join(" or ")),
        None if homes.is_empty() => format!("the keys here are {}", known.join(", ")),
        None => format!("`{}` belongs {}", entry.key, homes.join(" or ")),
    };
    let problem =
        Problem::new(entry.key_span.clone(), format!("unknown key `{}`", entry.key.escape_debug())).fix(fix);
    // A misspelt `token` holds a token all the same.
    let spelling_of_plain_key =
        nearest(&entry.key, known.iter().copied()).is_some_and(|name| name != "token");
    Err(if spelling_of_plain_key { problem } else { problem.hiding_value() })
}
