FROM node:22-slim
WORKDIR /srv/app
COPY package.json .
RUN npm install --omit=dev
COPY server.js .
COPY --from=protos . /srv/protos
USER node
