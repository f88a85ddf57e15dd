//! The headers and cookies that seawall knows. `docs/configuration.md` publishes these lists.
//!
//! Each is a purpose and its names, separated by spaces. A `*` at either end stands for any text.

pub type List = &'static [(&'static str, &'static str)];

/// Left out of the key, and still sent to the origin unless they are hop-by-hop.
pub const HARMLESS_HEADERS: List = &[
    (
        "Connection and framing",
        "connection keep-alive proxy-connection proxy-authorization te trailer transfer-encoding upgrade \
         http2-settings content-length expect early-data max-forwards cdn-loop",
    ),
    (
        "Answered by the cache itself",
        "accept-encoding if-range if-match if-none-match if-modified-since if-unmodified-since",
    ),
    (
        "Request ids and timing",
        "request-id *-request-id *-requestid *-req-id *-request-log-id correlation-id *-correlation-id *-correlationid \
         *-request-start x-queue-start cf-ray x-amz-cf-id x-azure-ref x-arr-log-id x-vercel-id rndr-id akamai-grn \
         x-varnish x-timer connect-time total-route-time postman-token amz-sdk-invocation-id x-vercel-proxy-signature*",
    ),
    (
        "Tracing",
        "traceparent tracestate *-traceparent *-tracestate trace-id *-trace-id *-traceid *-span-id *-spanid b3 x-b3-* \
         x-cloud-trace-context grpc-trace-bin x-ot-span-context sentry-trace newrelic x-newrelic-id \
         x-newrelic-transaction x-datadog-* x-dynatrace x-instana-* request-context sw8 x-envoy-force-trace",
    ),
];

/// Left out of the key, and out of a shared fill.
pub const CLIENT_HEADERS: List = &[
    (
        "Browser metadata",
        "user-agent referer dnt priority purpose x-purpose x-moz alt-used upgrade-insecure-requests cache-control \
         pragma sec-gpc sec-purpose sec-speculation-tags sec-fetch-site sec-fetch-mode sec-fetch-dest sec-fetch-user \
         sec-fetch-storage-access sec-ch-ua sec-ch-ua-mobile sec-ch-ua-platform sec-ch-ua-*",
    ),
    (
        "The client's connection",
        "via *-client-port *-real-port *-remote-port *-source-port x-amzn-tls-version x-amzn-tls-cipher-suite \
         x-azure-requestchain* fastly-ff",
    ),
    (
        "Envoy and Istio",
        "x-envoy-attempt-count x-envoy-expected-rq-timeout-ms x-envoy-is-timeout-retry x-envoy-decorator-operation \
         x-envoy-peer-metadata x-envoy-peer-metadata-id",
    ),
];

/// Left out of the key. In a shared fill they hold a placeholder.
pub const ADDRESS_HEADERS: List = &[(
    "The client's address",
    "x-forwarded-for *-forwarded-for *-proxied-for client-ip *-client-ip *-clientip *-real-ip *-connecting-ip \
     *-connecting-ipv6 *-connection-ip *-user-ip *-remote-ip *-remote-addr *-source-ip cf-pseudo-ipv4 \
     cloudfront-viewer-address x-azure-socketip x-envoy-external-address",
)];

/// In every key, on a route or off, and beyond the reach of a glob: each can make the origin answer for another
/// site, path, method or caller.
pub const STEERING_HEADERS: List = &[
    (
        "The site",
        "x-forwarded-host x-forwarded-proto x-forwarded-port x-forwarded-scheme x-forwarded-ssl x-forwarded-server \
         x-scheme x-host x-original-host cf-visitor cloudfront-forwarded-proto",
    ),
    (
        "The path or method",
        "x-forwarded-prefix x-forwarded-path x-forwarded-uri x-script-name x-original-url x-original-uri \
         x-rewrite-url x-envoy-original-path x-http-method-override x-http-method x-method-override",
    ),
    ("The calling service", "x-forwarded-client-cert x-envoy-internal"),
    (
        "A resource that is called a request",
        "*pull-request-id *merge-request-id *change-request-id *friend-request-id *payment-request-id *service-request-id \
         *support-request-id *access-request-id *leave-request-id *purchase-request-id *approval-request-id \
         *review-request-id *feature-request-id *refund-request-id *quote-request-id *booking-request-id",
    ),
];

pub const CREDENTIAL_HEADERS: List = &[
    (
        "Keys and tokens",
        "authorization x-api-key api-key apikey x-auth-token x-access-token private-token x-goog-api-key \
         x-functions-key ocp-apim-subscription-key x-amz-security-token",
    ),
    (
        "Identity from an authenticating proxy",
        "remote-user remote-email remote-groups x-remote-user x-authenticated-userid x-consumer-* tailscale-user-* \
         x-forwarded-user x-forwarded-email x-forwarded-groups \
         x-forwarded-preferred-username x-auth-request-* x-amzn-oidc-* x-amzn-mtls-* x-goog-authenticated-user-* \
         x-goog-iap-jwt-assertion x-endpoint-api-userinfo x-apigateway-api-userinfo cf-access-* \
         x-ms-client-principal* ssl-client-* client-cert",
    ),
];

/// An unknown header is a credential if one of these is a whole word, or words, of its name.
pub const CREDENTIAL_WORDS: List = &[(
    "Any other header with this word in its name",
    "auth authorization authentication token jwt secret password session signature credential credentials apikey \
     api-key access-key",
)];

/// These and the lists below are compared with the letters of a name, in lower case.
pub const CREDENTIAL_PARAMETERS: List = &[(
    "Credentials",
    "token *accesstoken *authtoken *apitoken *privatetoken *idtoken *refreshtoken *sessiontoken *securitytoken \
     *usertoken *jwt *bearer auth tokenauth *authorization *credential *credentials secret *clientsecret *apisecret \
     *appsecret password *passwd pwd *apikey *accesskey *authkey *secretkey *privatekey *sessionkey *appkey *userkey \
     *clientkey *consumerkey *licensekey *subscriptionkey signature *amzsignature *googsignature *authsignature sig \
     *apisig *hmac *sessid jsessionid",
)];

/// As often an ordinary filter as a credential, so a `public` route keeps them in the key and the fill.
pub const POSSIBLE_CREDENTIAL_PARAMETERS: List = &[(
    "Credentials that a `public` route does not remove",
    "*token *auth *secret *password *signature key sid *session *sessionid ticket *authcode *accesscode *passcode",
)];

/// A response header hands out a session or token if its name, up to the end of one of its words, is one of these.
pub const TOKEN_HEADERS: List = &[(
    "Words that hand out a session or token",
    "*token *jwt *session *sessionid *sessid sid *csrf *xsrf *nonce *secret *password *credential xcredentials *apikey \
     *accesskey *authkey *sessionkey *privatekey *secretkey *tokenid *bearer *loginticket *authticket *setcookie auth \
     authorization authentication oauth",
)];

pub const DESCRIPTIVE_ENDINGS: List = &[(
    "Last words that only describe one",
    "status reason message required enabled type method scheme scope scopes expires expiry expiration timeout ttl \
     lifetime limit count",
)];

/// In a name with `token`, one of these names a place in a list.
pub const PAGING_WORDS: List = &[(
    "Words for paging",
    "page paging pagination next prev previous continue continuation cursor skip sync delta resume resumption scroll \
     offset marker start starting after before",
)];

/// Removed from the key and from the fill.
pub const HARMLESS_COOKIES: List = &[
    (
        "Analytics and advertising",
        "_ga _gid _gat _ga_* _gat_* _gac_* _gcl_* _dc_gtm_* __utm* __gads __gpi __eoi FPID FPLC FPAU _fbp _fbc \
         _uetsid _uetvid _clck _clsk _ttp _tt_enable_cookie _pin_unauth _rdt_uuid _scid li_fat_id _hj* __hstc \
         __hssc __hssrc hubspotutk _mkto_trk ajs_anonymous_id ajs_user_id ajs_group_id amplitude_id* AMP_* \
         AMCV_* AMCVS_* s_cc s_sq _pk_id* _pk_ses* _pk_ref* _sp_id* _sp_ses* _ym_* ph_phc_* _dd_s ai_user \
         ai_session __stripe_mid __stripe_sid",
    ),
    ("Consent banners", "OptanonConsent OptanonAlertBoxClosed CookieConsent cookieyes-consent euconsent-v2"),
    (
        "Load balancer affinity",
        "AWSALB AWSALBCORS AWSALBTG AWSALBTGCORS AWSALBAPP-* AWSELB AWSELBCORS GCLB GCILB INGRESSCOOKIE ARRAffinity \
         ARRAffinitySameSite ApplicationGatewayAffinity ApplicationGatewayAffinityCORS BIGipServer* __cflb",
    ),
    ("Bot checks made before seawall", "__cf_bm _cfuvid __cfruid __cfwaitingroom cf_clearance aws-waf-token"),
];

pub fn names(list: List) -> impl Iterator<Item = &'static str> {
    list.iter().flat_map(|(_, names)| names.split_ascii_whitespace())
}

/// The names that end in `*`, without it.
pub(super) fn prefixes(list: List) -> impl Iterator<Item = &'static str> {
    names(list).filter_map(|name| name.strip_suffix('*'))
}

/// The names that begin with `*`, without it.
pub(super) fn suffixes(list: List) -> impl Iterator<Item = &'static str> {
    names(list).filter_map(|name| name.strip_prefix('*'))
}
