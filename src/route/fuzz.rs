use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};

use base64::Engine;
use http::request::Parts;
use percent_encoding::percent_decode_str;

use super::tests::{bearer, router};
use super::*;
use crate::fuzz;
use crate::http::encoding::Accepted;

const ROUTES: &str = "
    [[route]]
    path = '/p/{id}'
    ignore_query = ['utm*']
    depends_on = ['p.id = {id}', 'p.id = {?id}', 'p.id = {header.X-Tenant}']
    [[route]]
    path = '/p/mine'
    credentials = 'per_user'
    depends_on = ['p.id = {jwt.org.id}']
    [[route]]
    path = '/p/{id}/{*rest}'
    credentials = 'public'
    query = { embed = ['', 'a'] }
    depends_on = ['p.id = {id}']";

/// A target, and then header lines.
fn requests(check: impl Fn(&Router, Match, Parts)) {
    let jwt = format!("/p/mine\n{}", bearer(&serde_json::json!({ "exp": 2e9, "org": { "id": 7 } })));
    let seeds = [
        "/p/1?id=2&utm_a=3\nhost: a\nx-tenant: t\nx-tenant2: u\naccept-encoding: gzip\nuser-agent: u",
        "/p/caf%C3%A9?b=1&id=%32\ncookie: _ga=1; s=2\ncookie: t=3\nx-api-key: k",
        "/p/1/a/b?embed=a\nauthorization: x\ncookie: s=1\naccept: a\naccept: b",
        &jwt,
    ];
    let words = "/|/..|//|%2F|%2e|%25|%20|%3A|+|?|&|&id=1|&utm=1|&token=k|;jwt=k|&key=a|&embed=b|[]|mine|\ncookie: |; _ga=|\nx-tenant: |\nhost: ";
    let router = router(ROUTES);
    fuzz::bytes(&seeds, words, |input| {
        let (target, lines) = input.split_at(input.iter().position(|&b| b == b'\n').unwrap_or(input.len()));
        let (Ok(uri), Some(headers)) = (Uri::try_from(target), fuzz::headers(lines)) else { return false };
        let (found, loosely) = (router.find(&uri), router.find_loosely(&uri));
        assert_eq!(router.explain(&uri).ok(), found);
        let Some(found) = found.filter(|_| uri.authority().is_none()) else { return false };
        assert_eq!(loosely, Some(found));
        let (mut request, ()) = http::Request::new(()).into_parts();
        (request.uri, request.headers) = (uri, headers);
        check(&router, found, request);
        true
    });
}

fn key(router: &Router, found: Match, request: &Parts) -> Vec<u8> {
    let mut key = Vec::new();
    router.key(found, request, false, &mut key);
    key
}

#[test]
fn requests_with_one_key_ask_the_origin_the_same() {
    let is_harmless = |name: &str| {
        let lists = [known::HARMLESS_HEADERS, known::CLIENT_HEADERS, known::ADDRESS_HEADERS];
        lists.into_iter().flat_map(known::names).any(|glob| wildmatch::WildMatch::new(glob).matches(name))
    };
    let fills = RefCell::new(HashMap::new());
    requests(|router, found, mut request| {
        let before = key(router, found, &request);
        router.prepare_fill(found, &mut request);
        assert_eq!(key(router, found, &request), before);
        let mut headers = BTreeMap::<_, Vec<_>>::new();
        for (name, value) in request.headers.iter().filter(|(name, _)| !is_harmless(name.as_str())) {
            headers.entry(name.to_string()).or_default().push(value.as_bytes().to_vec());
        }
        // The server refuses a request with several.
        headers.entry("host".into()).or_insert(vec![vec![]]).dedup();
        // Credentials may stand anywhere among the other parameters.
        let mut target: Vec<_> = request.uri.to_string().split(['?', '&']).map(str::to_owned).collect();
        target.sort();
        let fill = (target, Accepted::of(&request.headers), headers);
        assert_eq!(*fills.borrow_mut().entry(before).or_insert(fill.clone()), fill);
    });
}

#[test]
fn a_key_reads_back_into_its_fields() {
    requests(|router, found, request| {
        let key = key(router, found, &request);
        let fields = KeyFields::of(&key).named();
        assert_eq!(fields["query"], router.keyed_target(Some(found), &request.uri).as_bytes());
        let tenants = request.headers.get_all("x-tenant").iter().flat_map(|line| line.as_bytes());
        assert!(fields.get("header x-tenant").into_iter().flatten().eq(tenants));
    });
    fuzz::bytes(&[b"namespac\x02\x01a\x02/p\x01x\xff\x01\0\0\0\0\0\0\0v\0\0"], "\x01", |key| {
        let fields = KeyFields::of(key).named();
        assert!(fields.values().map(Vec::len).sum::<usize>() <= key.len());
        !fields.is_empty()
    });
}

#[test]
fn a_value_is_the_one_that_a_lenient_origin_reads() {
    requests(|router, found, request| {
        let path = percent_decode_str(request.uri.path()).decode_utf8().unwrap();
        assert_eq!(path::normalized(request.uri.path()), path.trim_end_matches('/').to_ascii_lowercase());
        for dependency in &router.route(found).depends_on {
            let Some(values) = router.values(found, dependency, &request) else { continue };
            let read: Vec<String> = match &dependency.sources[0] {
                Source::Path(_) => path.split('/').nth(2).map(str::to_owned).into_iter().collect(),
                Source::Query(name) => {
                    let query = request.uri.query().unwrap().replace(';', "&");
                    let named = url::form_urlencoded::parse(query.as_bytes())
                        .filter(|(other, _)| other.split('[').next().unwrap().eq_ignore_ascii_case(name));
                    named.map(|(_, value)| value.into()).collect()
                }
                Source::Header(name) => {
                    let lines = request.headers.get_all(name).iter();
                    lines.flat_map(|line| line.to_str().unwrap().split(',')).map(str::to_owned).collect()
                }
                _ => continue,
            };
            assert_eq!(read, [&*values[0]]);
        }
    });
}

#[test]
fn a_token_gives_the_claims_of_its_payload() {
    let seeds =
        [r#"{"exp":1900000000,"org":{"id":7}}"#, r#"{"exp":"1.9e9","org.id":"a"}"#, r#"{"exp":1,"exp":2}"#];
    fuzz::text(&seeds, "e308|e-9|null|NaN|inf|[|]", |payload| {
        let token = format!("s=e30.{}.c2ln", base64::engine::general_purpose::URL_SAFE.encode(payload));
        let (claim, expiry) = (jwt::claim(token.as_bytes(), "org.id"), jwt::expiry(token.as_bytes()));
        let Ok(claims) = serde_json::from_str::<serde_json::Value>(payload) else { return false };
        assert_eq!(claim.as_ref(), claims.get("org.id").or(claims.pointer("/org/id")));
        if let Some(seconds) = claims["exp"].as_u64().filter(|seconds| *seconds < 1 << 40) {
            assert_eq!(expiry, Some(std::time::UNIX_EPOCH + std::time::Duration::from_secs(seconds)));
        }
        true
    });
}
