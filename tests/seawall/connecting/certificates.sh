# Makes the certificates of tls.rs in the current directory, mostly as the Postgres manual does.
set -eu
key() { openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out "$1.key"; }

own_root() { # NAME COMMON_NAME
  printf '[req]\ndistinguished_name=name\n[name]\n[root]\nbasicConstraints=critical,CA:true\n' >root.cnf
  openssl req -x509 -config root.cnf -extensions root -key "$1.key" -subj "/CN=$2" -out "$1.crt"
}

sign() { # NAME COMMON_NAME ISSUER EXTENSIONS [OPTIONS]
  key "$1"
  printf '%b\n' "$4" >extensions
  openssl req -new -config root.cnf -key "$1.key" -subj "/CN=$2" |
    openssl x509 -req -CA "$3.crt" -CAkey "$3.key" -CAcreateserial -extfile extensions -out "$1.crt" ${5:-}
}

# From OpenSSL 3.2 on, version 1 has to be asked for.
sign_v1() { # NAME COMMON_NAME ISSUER
  key "$1"
  openssl req -new -config root.cnf -key "$1.key" -subj "/CN=$2" -out request
  openssl req -x509v1 -config root.cnf -in request -CA "$3.crt" -CAkey "$3.key" -out "$1.crt" ||
    openssl x509 -req -in request -CA "$3.crt" -CAkey "$3.key" -CAcreateserial -out "$1.crt"
  openssl x509 -in "$1.crt" -text | grep -q 'Version: 1'
}

key root && own_root root Root
# Another authority of the same name.
key other && own_root other Root
openssl genpkey -algorithm RSA -out own.key && own_root own localhost
sign modern ignored.invalid root 'subjectAltName=DNS:localhost,DNS:*.db.invalid,IP:127.0.0.1' -sha384
sign middle Middle root 'basicConstraints=critical,CA:true'
sign common localhost middle 'basicConstraints=CA:false' && cat middle.crt >>common.crt
sign_v1 old localhost middle && cat middle.crt >>old.crt
# Its issuer has a certificate from the root, but is no authority.
sign_v1 unvouched localhost modern && cat modern.crt >>unvouched.crt
sign fenced Fenced root 'basicConstraints=critical,CA:true\nnameConstraints=permitted;DNS:db.invalid'
sign outside x.invalid fenced 'basicConstraints=CA:false' && cat fenced.crt >>outside.crt

sign_v1 client holder root
openssl pkcs8 -topk8 -in client.key -passout pass:hunter2 -out encrypted.key
openssl pkcs8 -topk8 -in client.key -nocrypt -outform DER -out client.der
mkdir -p with/.postgresql lists
cp root.crt with/.postgresql/root.crt
cp client.crt with/.postgresql/postgresql.crt
cp client.key with/.postgresql/postgresql.key
chmod 600 ./*.key client.der with/.postgresql/*.key

printf '[ca]\ndefault_ca=own\n[own]\ndatabase=index\ndefault_md=sha256\ndefault_crl_days=1\n' >ca.cnf
: >index
authority() { openssl ca -config ca.cnf -cert root.crt -keyfile root.key "$@"; }
authority -gencrl -out empty.crl
authority -revoke modern.crt
authority -gencrl -out revoked.crl
cp revoked.crl "lists/$(openssl crl -in revoked.crl -hash -noout).r0"

printf '[ca]\ndefault_ca=own\n[own]\ndatabase=index\nserial=root.srl\nnew_certs_dir=.\ndefault_md=sha256\n' >ca.cnf
printf 'policy=any\n[any]\ncommonName=supplied\n' >>ca.cnf
key expired
openssl req -new -config root.cnf -key expired.key -subj /CN=localhost -out request
authority -batch -in request -startdate 20200101000000Z -enddate 20200102000000Z -out expired.crt
