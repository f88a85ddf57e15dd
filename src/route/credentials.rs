//! Tells credentials by their names and looks: in a query, and in the headers of a response.

use std::sync::LazyLock;

use smallvec::SmallVec;
use wildmatch::WildMatch;

use super::headers::ends;
use super::known::{self, List};

static CERTAIN: LazyLock<Names> = LazyLock::new(|| Names::new(known::CREDENTIAL_PARAMETERS));
static POSSIBLE: LazyLock<Names> = LazyLock::new(|| Names::new(known::POSSIBLE_CREDENTIAL_PARAMETERS));
static TOKENS: LazyLock<Names> = LazyLock::new(|| Names::new(known::TOKEN_HEADERS));

/// These outweigh a word for paging, as in `X-Auth-Token-Next`.
const NEVER_PAGING: [&str; 6] = ["auth", "access", "refresh", "session", "csrf", "xsrf"];

/// A list of names, by their last letter. Every query parameter of every hit is looked up.
struct Names([Vec<&'static str>; 32]);

impl Names {
    fn new(list: List) -> Self {
        let ending_in =
            |index| known::names(list).filter(|name| Self::index(name.as_bytes()) == index).collect();
        Self(std::array::from_fn(ending_in))
    }

    fn index(letters: &[u8]) -> usize {
        letters.last().map_or(0, |last| usize::from(last % 32))
    }

    fn has(&self, letters: &[u8]) -> bool {
        self.0[Self::index(letters)].iter().any(|name| match name.strip_prefix('*') {
            Some(ending) => ends(letters, ending),
            None => letters == name.as_bytes(),
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Credential {
    /// It may as well be an ordinary parameter.
    Possible,
    Certain,
}

pub struct CredentialRules {
    exceptions: Vec<WildMatch>,
}

impl CredentialRules {
    pub fn new(not_credentials: &[String]) -> Self {
        Self {
            exceptions: not_credentials.iter().map(|glob| WildMatch::new_case_insensitive(glob)).collect(),
        }
    }

    /// `name` is decoded.
    #[inline]
    pub fn in_query(&self, name: &str, value: &str) -> Option<Credential> {
        let letters: SmallVec<u8, 32> = letters(name).collect();
        let found = if CERTAIN.has(&letters) {
            Credential::Certain
        } else if POSSIBLE.has(&letters) || is_jwt(value.as_bytes()) {
            Credential::Possible
        } else {
            return None;
        };
        (!value.is_empty() && !self.is_exception(name)).then_some(found)
    }

    /// Whether a response header hands out a session or token.
    pub fn in_response(&self, name: &str, value: &[u8]) -> bool {
        let (mut so_far, mut is_named, mut last) = (SmallVec::<u8, 64>::new(), false, "");
        for word in name.split(['-', '_']) {
            let start = so_far.len();
            so_far.extend(letters(word));
            is_named |= TOKENS.has(&so_far) || TOKENS.has(&so_far[start..]);
            last = word;
        }
        let only_describes = || known::names(known::DESCRIPTIVE_ENDINGS).any(|ending| ending == last);
        let looks_like_one = (is_named && !only_describes()) || is_jwt(value.trim_prefix(b"Bearer "));
        looks_like_one && !value.is_empty() && !self.is_exception(name)
    }

    #[cold]
    fn is_exception(&self, name: &str) -> bool {
        let letters: String = letters(name).map(char::from).collect();
        // A signed cursor may look like a JWT, and have no `token` in its name.
        let (before, after) = letters.split_once("token").unwrap_or((&letters, ""));
        let is_for_paging = known::names(known::PAGING_WORDS)
            .any(|word| before.ends_with(word) || after == word)
            && !NEVER_PAGING.iter().any(|word| letters.contains(word));
        is_for_paging || self.exceptions.iter().any(|glob| glob.matches(name))
    }
}

/// `api_key`, `apiKey`, `API-KEY` and `api_key[0]` all have the same letters.
fn letters(name: &str) -> impl Iterator<Item = u8> {
    name.bytes().filter(u8::is_ascii_alphabetic).map(|letter| letter.to_ascii_lowercase())
}

/// Three parts, of which the first two are JSON objects in base64.
fn is_jwt(value: &[u8]) -> bool {
    let parts = || value.split(|&byte| byte == b'.');
    value.starts_with(b"eyJ") && parts().count() == 3 && parts().take(2).all(|part| part.starts_with(b"ey"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const JWT: &str = "eyJhbGciOiJIUzI1NiJ9.eyJhIjoxfQ.c2ln";

    #[test]
    fn parameters_are_known_in_any_spelling() {
        let rules = CredentialRules::new(&["Coin*".into()]);
        let all = |names: &str, value, expected| {
            names.split(' ').for_each(|name| assert_eq!(rules.in_query(name, value), expected, "{name}"));
        };
        let certain = "access_token token apiKey API-KEY api_key[] private_token token_auth auth jwt client_secret \
                       X-Amz-Signature sig PHPSESSID password page_access_token nextcloud_token next-auth.session-token";
        all(certain, "k", Some(Credential::Certain));
        all("key sid session session_id", "k", Some(Credential::Possible));
        all("t", JWT, Some(Credential::Possible));
        let ordinary = "pageToken next_token $skiptoken continuation-token syncToken author keyword sort_key monkey \
                        design token_id tokens session_type coin_token";
        all(ordinary, "k", None);
        all("cursor after", JWT, None);
        all("token", "", None);
    }

    #[test]
    fn response_headers_that_hand_out_a_token_are_told_from_those_that_look_alike() {
        let rules = CredentialRules::new(&["X-Jenkins-Session".into()]);
        let all = |names: &str, value: &str, expected| {
            for name in names.split(' ') {
                assert_eq!(rules.in_response(name, value.as_bytes()), expected, "{name}");
            }
        };
        let tokens = "x-auth-token authorization access-token x-csrftoken x-xsrf-token x-session-id mcp-session-id \
                      woocommerce-session x-api-key x-wp-nonce x-subject-token x-auth x-token-value x_refresh_token";
        all(tokens, "t", true);
        all("x-guest", &format!("Bearer {JWT}"), true);
        let others = "x-next-page-token x-continuation-token next-token x-ms-continuation x-token-next token-type \
                      access-control-allow-credentials www-authenticate x-clerk-auth-status x-session-timeout x-author \
                      x-ratelimit-remaining-tokens x-oauth-scopes surrogate-key signature x-jenkins-session";
        all(others, "t", false);
    }
}
