// A gRPC reward service:  npm install && node server.js 127.0.0.1:7200
// If REWARD_TOKEN is set, callers need it.
const { createHash, timingSafeEqual } = require("node:crypto");
const grpc = require("@grpc/grpc-js");
const loader = require("@grpc/proto-loader");

const includeDirs = [process.env.PROTOS ?? `${__dirname}/../../../protos`];
const contract = loader.loadSync("quartet/v1/reward.proto", { includeDirs, defaults: true });

// The share of the alphabet that the response uses.
function score({ id, response }) {
  const letters = new Set(response.toLowerCase().match(/[a-z]/g));
  return { id, reward: letters.size / 26, details: { characters: [...response].length } };
}

function admits(call) {
  const token = process.env.REWARD_TOKEN;
  const digest = (text) => createHash("sha256").update(String(text)).digest();
  return !token || timingSafeEqual(digest(call.metadata.get("authorization")), digest(`Bearer ${token}`));
}

const server = new grpc.Server({ "grpc.max_receive_message_length": 256 << 20 });
server.addService(contract["quartet.v1.ScoringService"], {
  Score(call, reply) {
    if (!admits(call)) return reply({ code: grpc.status.UNAUTHENTICATED, details: "wrong token" });
    reply(null, { results: call.request.samples.map(score) });
  },
});
server.bindAsync(process.argv[2], grpc.ServerCredentials.createInsecure(), (error) => {
  if (error) throw error;
});
