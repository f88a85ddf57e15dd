//! Tells credentials by their names and looks: in a query, and in the headers of a response.

use std::sync::LazyLock;

use percent_encoding::percent_decode_str;
use wildmatch::WildMatch;

use super::known::{self, List};

static CERTAIN: LazyLock<Names> = LazyLock::new(|| Names::new(known::CREDENTIAL_PARAMETERS));
static POSSIBLE: LazyLock<Names> = LazyLock::new(|| Names::new(known::POSSIBLE_CREDENTIAL_PARAMETERS));
static TOKENS: LazyLock<Names> = LazyLock::new(|| Names::new(known::TOKEN_HEADERS));

/// These outweigh a word for paging, as in `X-Auth-Token-Next`.
const NEVER_PAGING: [&str; 10] =
    ["auth", "access", "refresh", "session", "csrf", "xsrf", "jwt", "secret", "password", "apikey"];

/// The last 16 letters of a name, in lower case. `api_key`, `apiKey`, `API-KEY` and `api_key[0]` all have the same.
///
/// Every query parameter of every hit is looked up, so they are packed into one number.
#[derive(Clone, Copy, Default)]
struct Letters(u128);

impl Letters {
    #[inline]
    fn then(self, text: impl Iterator<Item = u8>) -> Self {
        let letters = text.map(|byte| byte | 0x20).filter(u8::is_ascii_lowercase);
        Self(letters.fold(self.0, |packed, letter| packed << 8 | u128::from(letter)))
    }

    fn last(self) -> usize {
        self.0 as usize % 32
    }
}

/// A list of names, by their last letter. Each comes with the mask of the letters that must be its own.
struct Names([Vec<(Letters, u128)>; 32]);

impl Names {
    fn new(list: List) -> Self {
        let mut names = Self(Default::default());
        for name in known::names(list) {
            let letters = Letters::default().then(name.bytes());
            let mask = name.strip_prefix('*').map_or(u128::MAX, |ending| (1 << (8 * ending.len())) - 1);
            names.0[letters.last()].push((letters, mask));
        }
        names
    }

    #[inline]
    fn has(&self, letters: Letters) -> bool {
        self.0[letters.last()].iter().any(|(name, mask)| letters.0 & mask == name.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

    /// `name` is as it was sent.
    #[inline]
    pub fn in_query(&self, name: &str, value: &str) -> Option<Credential> {
        let letters = Letters::default().then(percent_decode_str(name));
        let found = if CERTAIN.has(letters) {
            Credential::Certain
        } else if POSSIBLE.has(letters) || is_jwt(value.as_bytes()) || has_credential_as_stem(name) {
            Credential::Possible
        } else {
            return None;
        };
        // As in `requires_auth=true`.
        let is_flag = matches!(value, "" | "true" | "false" | "True" | "False");
        (!is_flag && !self.is_exception(&percent_decode_str(name).decode_utf8_lossy())).then_some(found)
    }

    /// Whether a response header hands out a session or token.
    pub fn in_response(&self, name: &str, value: &[u8]) -> bool {
        let (mut so_far, mut is_named, mut last) = (Letters::default(), false, b"".as_slice());
        for word in name.as_bytes().split(|byte| matches!(byte, b'-' | b'_')) {
            so_far = so_far.then(word.iter().copied());
            is_named |= TOKENS.has(so_far) || TOKENS.has(Letters::default().then(word.iter().copied()));
            last = word;
        }
        let only_describes =
            || known::names(known::DESCRIPTIVE_ENDINGS).any(|ending| ending.as_bytes() == last);
        let looks_like_one = (is_named && !only_describes()) || is_jwt(value.trim_prefix(b"Bearer "));
        looks_like_one && !matches!(value, b"" | b"true" | b"false") && !self.is_exception(name)
    }

    #[cold]
    fn is_exception(&self, name: &str) -> bool {
        let letters = name.replace(|c: char| !c.is_ascii_alphabetic(), "").to_ascii_lowercase();
        let is_paging = |word: &str| known::names(known::PAGING_WORDS).any(|known| known == word);
        // A signed cursor may look like a JWT, and have no `token` in its name. Words may be run together.
        let is_about_paging = |word: &str| {
            let word = word.trim_suffix("token");
            is_paging(word) || (1..word.len()).any(|at| is_paging(&word[..at]) && is_paging(&word[at..]))
        };
        let spaced = name.chars().flat_map(|c| [c.is_ascii_uppercase().then_some(' '), Some(c)]).flatten();
        let spaced = spaced.collect::<String>();
        let has_paging_word = [name, &spaced].iter().any(|name| {
            name.to_ascii_lowercase().split(|c: char| !c.is_ascii_alphabetic()).any(is_about_paging)
        });
        has_paging_word && !NEVER_PAGING.iter().any(|word| letters.contains(word))
            || self.exceptions.iter().any(|glob| glob.matches(name))
    }
}

/// As in `access_token_v2` and `accessToken[value]`.
#[inline]
fn has_credential_as_stem(name: &str) -> bool {
    matches!(name.as_bytes(), [.., b'0'..=b'9' | b']'] | [.., b'%', b'5', b'D' | b'd']) && {
        let name = percent_decode_str(name).decode_utf8_lossy();
        let unversioned = || name.trim_end_matches(|c: char| c.is_ascii_digit()).strip_suffix(['v', 'V']);
        let stem = name.split_once('[').map(|(stem, _)| stem).or_else(unversioned);
        stem.is_some_and(|stem| CERTAIN.has(Letters::default().then(stem.bytes())))
    }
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
                       X-Amz-Signature sig PHPSESSID password page_access_token api_sig next-auth.session-token";
        all(certain, "k", Some(Credential::Certain));
        let possible = "key sid session session_id nextcloud_token baseToken time_signature access_token_v2 auth_code \
                        accessToken[value] token%5Bid%5D ticket passcode asyncToken";
        all(possible, "k", Some(Credential::Possible));
        all("requires_auth is_secret", "true", None);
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
                      woocommerce-session x-api-key x-wp-nonce x-subject-token x-auth x-token-value x_refresh_token \
                      x-sessionkey x-tokenid x-credentials x-bearer x-oauth x-login-ticket x-private-key set-cookie2 \
                      x-jwt-next x-async-token x-restart-token";
        all(tokens, "t", true);
        all("x-guest", &format!("Bearer {JWT}"), true);
        let others = "x-next-page-token x-continuation-token next-token x-ms-continuation x-token-next token-type \
                      access-control-allow-credentials www-authenticate x-clerk-auth-status x-session-timeout x-author \
                      x-ratelimit-remaining-tokens x-oauth-scopes surrogate-key signature x-jenkins-session \
                      x-next-batch-token x-token-next-page x-nextpagetoken";
        all(others, "t", false);
    }
}
