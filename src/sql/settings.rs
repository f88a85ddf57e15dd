//! What a statement's session logs in with. All else is left to the URL, the role, the database and the server.

use std::sync::LazyLock;

use super::APPLICATION_NAME;

/// The settings that libpq takes from variables of their own.
static FROM_ENVIRONMENT: LazyLock<Vec<(&str, String)>> = LazyLock::new(|| {
    let variables = [("TimeZone", "PGTZ"), ("DateStyle", "PGDATESTYLE")].into_iter();
    let set = variables.filter_map(|(name, variable)| Some((name, std::env::var(variable).ok()?)));
    set.filter(|(_, value)| !value.is_empty() && !value.eq_ignore_ascii_case("default")).collect()
});

pub fn parameters() -> Vec<(&'static str, &'static str)> {
    let given = FROM_ENVIRONMENT.iter().map(|(name, value)| (*name, value.as_str()));
    given.chain([("application_name", APPLICATION_NAME)]).collect()
}
